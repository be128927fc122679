"""A stored reconstruction beside its truth or its measurement."""

import math

import numpy as np

from cassi_fast.io import Cube
from cassi_fast.io.stored import describe

from .batch import log

SCALE_MISMATCH = 3.0  # no method misjudges a scene's brightness by this factor
UNITS_MISMATCH = 10.0  # two exposures of a scene are seldom further apart


def alike(estimate: Cube, truth: Cube, what: str = "truth") -> Cube:
    """``truth`` on the estimate's wavelengths, and sure to have its shape."""
    if estimate.wavelengths and truth.wavelengths:
        same_count = len(estimate.wavelengths) == len(truth.wavelengths)
        if not (same_count and np.allclose(estimate.wavelengths, truth.wavelengths, rtol=0, atol=1)):
            truth = truth.resampled(estimate.wavelengths)
            log.info("resampled the %s to the reconstruction's %d wavelengths", what, len(estimate.data))
    if estimate.data.shape != truth.data.shape:
        raise ValueError(
            f"expected a {what} of {describe(estimate.data.shape)} (bands first), got {describe(truth.data.shape)}; "
            "see --crop and --resample"
        )
    return truth


def gain_to_match(cube: Cube, other: Cube) -> float:
    """What brings ``other`` into the cube's units: 1, the ratio of their full scales, or else of their brightness."""
    ours, theirs = _brightness(cube.data), _brightness(other.data)
    if not (ours and theirs):
        return 1.0
    known = 1.0, (cube.full_scale or 1) / (other.full_scale or 1)
    nearest = min(known, key=lambda gain: abs(math.log(gain * theirs / ours)))
    return nearest if 1 / UNITS_MISMATCH < nearest * theirs / ours < UNITS_MISMATCH else ours / theirs


def comparable(estimate: Cube, truth: Cube, peak: float | None) -> tuple[Cube, np.ndarray]:
    """Both cubes on the estimate's wavelengths, in units where the truth's peak is 1."""
    truth = alike(estimate, truth)
    reference = truth.normalised(peak).data
    scaled = estimate.scaled(_full_scale(estimate, _brightness(reference), truth.full_scale, peak))
    return Cube(scaled.data, estimate.wavelengths or truth.wavelengths), reference


def residual(explained: np.ndarray, frame: np.ndarray, valid: np.ndarray | None) -> float:
    """‖Φx − y‖ / ‖y‖ over the valid pixels."""
    error = np.linalg.norm(((explained - frame) * (1 if valid is None else valid)).astype(float))
    size = np.linalg.norm(frame.astype(float))
    return float(error / size) if size else math.inf if error else 0.0


def _full_scale(estimate: Cube, true_brightness: float, counts: float | None, peak: float | None) -> float | None:
    """The estimate's value for 1. It may be in the truth's counts or in [0, 1] already, and its brightness tells."""
    readings = [peak, estimate.full_scale] if peak else [estimate.full_scale or counts, estimate.full_scale]
    brightness = _brightness(estimate.data)
    if not (brightness and true_brightness):
        return readings[0]
    ratios = {scale: brightness / (scale or 1) / true_brightness for scale in readings}
    for scale, ratio in ratios.items():
        if 1 / SCALE_MISMATCH < ratio < SCALE_MISMATCH:
            if peak and scale != peak:
                log.info("the reconstruction's brightness shows that its own peak is %g", scale or 1)
            return scale
    if peak is None:
        raise ValueError(
            f"the reconstruction is {min(ratios.values(), key=lambda ratio: abs(math.log(ratio))):.3g} times as bright "
            "as the truth, so their units seem to differ; give the truth's value for 1 with --peak"
        )
    return peak


def _brightness(cube: np.ndarray) -> float:
    return float(np.mean([np.abs(band, dtype=np.float32).mean() for band in cube]))
