"""An imperfect camera in NumPy and SciPy, on a grid finer than its pixels. It shares no code with the package."""

import numpy as np
from scipy import ndimage

FINE = 4


def capture(
    scene, mask, offsets, *, down=0, right=0, turn=0, scale=0, tilt=0, blur=0, width=0, pedestal=0, photons=None
):
    """The frame of a scene (L, H, W) through a mask (H, W) that is displaced, scaled, and turned clockwise.

    ``tilt`` is the dispersion's angle in degrees, ``blur`` the lens's σ, and ``width`` that of a band in pixels.
    ``pedestal`` is a share of the brightest pixel, at which there are ``photons``.
    """
    scene, mask, offsets = np.asarray(scene, "f4"), np.asarray(mask, "f4"), np.asarray(offsets, float)
    cosine, sine = np.cos(np.radians(turn)), np.sin(np.radians(turn))
    back, centre = np.array([[cosine, -sine], [sine, cosine]]) / (1 + scale), (np.array(mask.shape) * FINE - 1) / 2
    origin = centre - back @ (centre + FINE * np.array([down, right]))
    aperture = ndimage.affine_transform(_enlarged(mask), back, origin, order=1, mode="grid-wrap")

    (height, length), margin = aperture.shape, 4 * FINE
    light = np.zeros((height + 2 * margin, length + FINE * int(np.ceil(offsets.max())) + 2 * margin), "f4")
    for band, offset in zip(scene, offsets, strict=True):
        coded = _enlarged(band) * aperture
        drop = np.tan(np.radians(tilt)) * (offset - offsets.max() / 2)
        for top, share in _neighbours(margin + FINE * drop):
            for left, part in _neighbours(margin + FINE * offset):
                light[top : top + height, left : left + length] += np.float32(share * part) * coded
    if width:
        light = ndimage.convolve1d(light, np.r_[0.5, np.ones(round(FINE * width) - 1), 0.5] / round(FINE * width))
    light = ndimage.gaussian_filter(light, FINE * blur)[margin:-margin, margin:-margin]

    frame = light.reshape(height // FINE, FINE, -1, FINE).mean((1, 3))
    peak = frame.max()
    if photons:
        frame = np.random.default_rng(0).poisson(frame * photons / peak) * peak / photons
    return (frame + pedestal * peak).astype("f4")


def _enlarged(image):
    return image.repeat(FINE, 0).repeat(FINE, 1)


def _neighbours(position):
    below, rest = int(position // 1), position % 1
    return [(below, 1 - rest), (below + 1, rest)] if rest else [(below, 1)]
