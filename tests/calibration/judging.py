"""Scores a camera of a `RawRig`, and builds the one that knows all of its secrets."""

import numpy as np
import torch

import cassi_fast as cf
from tests.calibration.raw_rig import on_pixels


def corners(rig, camera):
    """For each band, where in the rig's field the camera's first pixel lies. A right camera has them all alike."""
    offsets = np.array(camera.offsets)
    drops = np.tan(np.radians(camera.optics.tilt or 0)) * (offsets - offsets.max() / 2)
    return np.array(camera.sensor.origin) + np.c_[drops, offsets] - np.stack(rig.place(camera.wavelengths), 1)


def psnr(cube, rig, camera, scene):
    """Against the reflectance, two pixels clear of the field's border."""
    corner = corners(rig, camera).mean(0)
    truth = np.stack([on_pixels(scene(nm), corner, camera.scene_shape) for nm in camera.wavelengths])
    inside = (
        slice(None),
        *(slice(2 - round(at), size - 2 - round(at)) for at, size in zip(corner, rig.field, strict=True)),
    )
    return float(cf.metrics.psnr(np.asarray(cube)[inside], truth[inside], band_axis=0))


def true_camera(rig, wavelengths):
    positions = rig.position(wavelengths)
    offsets = positions - positions.min()
    top = rig.corner[0] + np.tan(np.radians(rig.tilt)) * (positions.min() + offsets.max() / 2)
    place = np.array([top, rig.corner[1] + positions.min()])
    origin = np.floor(place)
    mask = on_pixels(rig.aperture, origin - place, np.add(rig.field, 1))
    fine, powers = rig.spectrum
    nearest = np.abs(rig.position(fine)[:, None] - positions).argmin(1)
    counts = np.bincount(nearest, powers, len(wavelengths))
    return cf.CASSI(
        mask * counts.max(),
        offsets=offsets,
        wavelengths=wavelengths,
        blur=rig.blur,
        tilt=rig.tilt,
        band_width=np.abs(np.gradient(offsets)),
        response=counts / counts.max(),
        sensor=cf.Sensor(
            rig.sensor, origin.astype(int).tolist(), torch.tensor(rig.dark), torch.tensor(rig.hot | rig.dead)
        ),
    )
