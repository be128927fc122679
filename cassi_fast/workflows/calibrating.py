"""``cassi-fast calibrate``."""

from pathlib import Path
from typing import Any

import numpy as np

from cassi_fast import plots
from cassi_fast.calibration.pooling import MOST_FRAMES
from cassi_fast.io import find_frames
from cassi_fast.io.atomic import check_suffix
from cassi_fast.io.cameras import SUFFIX, write_camera
from cassi_fast.io.geometry import likely_wavelengths
from cassi_fast.io.reading import Source
from cassi_fast.io.writing import check_outputs
from cassi_fast.reconstruction import Reconstructor
from cassi_fast.reconstruction.calibrating import calibration

from .batch import Sources, listed, log, name_of
from .captures import Rig


def calibrate_files(
    frames: Sources, *, out: Source, picture: bool = True, overwrite: bool = False, **options: Any
) -> Path:
    """Write the camera that frames of ordinary scenes show, and a picture of the first one's cube and residual."""
    rig = Rig(**options)
    sources, path = listed(frames, lambda source: find_frames(source, but=rig.files)), Path(out)
    check_suffix(path, [SUFFIX])
    check_outputs([path, path.with_suffix(".png")] if picture else [path], [*sources, *rig.files], overwrite)
    captures = rig.captures()
    read = [captures.read(source) for source in sources[:: -(-len(sources) // MOST_FRAMES)]]
    first, valid, given = read[0]
    finding = calibration(np.stack([frame for frame, _, _ in read]), given, valid)
    log.info("found: %s", finding)
    camera = finding.correction.applied_to(given)
    if picture:
        reconstructor = Reconstructor(camera, check=True)
        cube, (report,) = reconstructor(first, valid=valid), reconstructor.reports
        fit = f"left-out pixels are missed by {finding.after:.1%}, and uncalibrated by {finding.before:.1%}"
        title = f"{name_of(sources[0])} through {path.name}: {fit}"
        sheet = plots.sheet(cube, likely_wavelengths(camera), measurement=first, residual=report.residual, title=title)
        plots.save(sheet, path.with_suffix(".png"), overwrite=overwrite)
    write_camera(path, camera, overwrite=overwrite)
    log.info("wrote %s", f"{path} and {path.with_suffix('.png')}" if picture else path)
    return path
