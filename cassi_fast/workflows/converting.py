"""``cassi-fast convert``."""

from collections.abc import Sequence
from pathlib import Path

import imageio.v3 as iio

from cassi_fast import plots
from cassi_fast.io import Cube, atomic_write, find_cubes, read_cube, write_cube
from cassi_fast.io.cube import Crop
from cassi_fast.io.reading import Source
from cassi_fast.io.stored import describe
from cassi_fast.io.writing import SUFFIXES, check_outputs

from .batch import Sources, for_each, listed, log, name_of, output_paths


def scaled(source: Source, cube: Cube, peak: float | None, resample: Sequence[float] | None) -> Cube:
    """A cube to compute with: float32, with its full scale at 1 if that is known, at the wavelengths asked for."""
    if divisor := cube.divisor(peak):
        log.info("%s: divided by %g", name_of(source), divisor)
    cube = cube.scaled(divisor)
    return cube if resample is None else cube.resampled(resample)


def convert(
    cubes: Sources,
    *,
    out: Source,
    format: str = "mat",
    wavelengths: Sequence[float] | None = None,
    resample: Sequence[float] | None = None,
    crop: Crop | None = None,
    peak: float | None = None,
    band_axis: int | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write cubes in another format, or as sRGB pictures (``.png``), and return the files.

    Values and their type are kept. With ``resample`` or ``peak`` they become float32 fractions of full scale.
    """
    sources = listed(cubes, find_cubes)
    outputs = output_paths(sources, out, format, (*SUFFIXES, ".png"))
    check_outputs(outputs, [*sources, wavelengths, resample], overwrite)

    def work(index: int) -> Path:
        source, output = sources[index], outputs[index]
        cube = read_cube(source, wavelengths=wavelengths, band_axis=band_axis).cropped(crop)
        if resample is not None or peak is not None or not cube.type_shows_scale:
            cube = scaled(source, cube, peak, resample)
        if output.suffix.lower() == ".png":
            with atomic_write(output, overwrite=overwrite) as temporary:
                iio.imwrite(temporary, plots.srgb(cube.data, cube.wavelengths), extension=".png", compress_level=3)
            log.info("wrote %s (%s)", output, "sRGB" if plots.is_true_colour(cube.wavelengths) else "false colour")
        else:
            write_cube(output, cube, overwrite=overwrite)
            log.info("wrote %s (%s × %d bands)", output, describe(cube.data.shape[1:]), len(cube.data))
        return output

    return for_each(sources, work)
