"""``cassi-fast view``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import cassi_fast

from . import options as o
from .console import logging_to_terminal

BESIDE = "Beside it"


def view(
    cube: Annotated[str, typer.Argument(help="A cube's file, or a folder of bands.")],
    second: Annotated[str | None, typer.Argument(help="Another cube of the same scene, to compare.")] = None,
    truth: Annotated[str | None, o.option(BESIDE, "The true cube.", "FILE")] = None,
    measurement: Annotated[
        str | None, o.option(BESIDE, "The frame, for its residual. Needs --mask or --camera.", "FILE")
    ] = None,
    out: Annotated[str | None, o.option(o.OUTPUT, "The page (default: the cube's name, with .html).", "FILE")] = None,
    show: Annotated[bool, typer.Option("--open", help="Open it in the browser.", rich_help_panel=o.OUTPUT)] = False,
    points: o.Points = None,
    overwrite: o.Overwrite = False,
    wavelengths: o.Wavelengths = None,
    resample: o.Resample = None,
    crop: o.CubeCrop = None,
    band_axis: o.BandAxis = None,
    mask: Annotated[str | None, o.MASK] = None,
    camera: o.Camera = None,
    step: o.Step = None,
    offsets: o.Offsets = None,
    axis: o.Axis = None,
    mask_crop: o.MaskCrop = None,
    dark: o.Dark = None,
    bad_pixels: o.BadPixels = None,
    frame_crop: o.FrameCrop = None,
) -> None:
    """Write a web page for exploring a cube's bands and spectra. It needs no server or network."""
    arguments: dict[str, Any] = dict(locals())
    del arguments["show"]
    from cassi_fast.workflows.batch import name_of

    page = arguments["out"] = out or f"{name_of(cube)}.html"
    with logging_to_terminal():
        cassi_fast.view(**arguments)
    if show:
        typer.launch(Path(page).resolve().as_uri())
