"""The commands that go from files to files. Each passes its options to the Python function of the same purpose."""

import os
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import rich
import typer

import cassi_fast

from . import options as o
from .console import logging_to_terminal


def demo(
    out: Annotated[str, o.option(o.OUTPUT, "The picture.", "FILE")] = "cassi-fast-demo.png",
    size: Annotated[int, o.option(o.CUBES, "The scene's height and width.")] = 256,
    method: o.Method = None,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Make a scene, measure it, reconstruct it and draw the result. Needs no files."""
    with logging_to_terminal(), cassi_fast.compiling_in_background():
        cassi_fast.demo(**locals())


@o.with_rig
def reconstruct(
    measurements: Annotated[
        list[str], typer.Argument(metavar="MEASUREMENT", help="Frames, stacks, or folders of them.")
    ],
    out: o.Out,
    format: o.Format = "mat",
    mask: o.Masks = None,
    side: Annotated[
        list[str] | None, o.option(o.CAMERA, "A side camera's image or stack, or a folder with the same names.", "PATH")
    ] = None,
    response: o.Response = None,
    method: o.Method = None,
    weights: o.Weights = None,
    stages: o.Stages = None,
    scaling: o.Scaling = None,
    network: o.Network = None,
    model: o.Model = None,
    iterations: Annotated[int | None, o.option(o.METHOD, "The most iterations of a training-free method.")] = None,
    weight: Annotated[
        float | None,
        typer.Option("--tv-weight", help="How strongly a training-free method smooths.", rich_help_panel=o.METHOD),
    ] = None,
    components: Annotated[int | None, o.option(o.METHOD, "How many cosines make a spectrum in spectral-tv.")] = None,
    temporal: Annotated[
        bool, typer.Option("--temporal", help="Let each frame build on the last.", rich_help_panel=o.METHOD)
    ] = False,
    device: o.Device = None,
    precision: o.Precision = None,
    wait: o.Wait = False,
    despike: Annotated[bool, o.option(o.RAW, "Leave out hot and dead pixels, or keep every pixel.")] = True,
    check: Annotated[
        bool, o.option(o.CAMERA, "Check the camera against the frames and correct it, or take it as given.")
    ] = True,
    picture: Annotated[bool, o.option(o.OUTPUT, "Draw a PNG sheet beside each cube.")] = True,
    points: o.Points = None,
    overwrite: o.Overwrite = False,
    **rig: Any,
) -> None:
    """Recover the cube behind each measurement. FILE:NAME picks a variable in any file."""
    arguments: dict[str, Any] = o.passed_on(locals()) | {"model": o.keywords(model, scaling)}
    del arguments["scaling"]
    with logging_to_terminal(), nullcontext() if arguments.pop("wait") else cassi_fast.compiling_in_background():
        cassi_fast.reconstruct_files(**arguments, divide=True)


@o.with_rig
def calibrate(
    out: Annotated[str, o.option(o.OUTPUT, "The camera's .safetensors file.", "FILE")],
    frames: Annotated[
        list[str] | None, typer.Argument(metavar="FRAME", help="Frames of ordinary scenes, or folders of them.")
    ] = None,
    lasers: Annotated[
        list[str] | None,
        o.option(o.BENCH, "The evenly lit mask: 532=FILE, a file such as 532nm.tif, or a folder of those.", "PATH"),
    ] = None,
    filters: Annotated[list[str] | None, o.option(o.BENCH, "The same through narrow filters.", "PATH")] = None,
    white: Annotated[
        str | None, o.option(o.BENCH, "Frames of a white target. Cubes are then reflectances.", "PATH")
    ] = None,
    lamp: Annotated[
        str | None, o.option(o.BENCH, "Instead, the lamp's spectrum: rows of a wavelength and a power.", "FILE")
    ] = None,
    optics: Annotated[
        bool, o.option(o.OUTPUT, "Keep blur, tilt and lamp as they are, or fold them into the mask, as LDM-DUN needs.")
    ] = True,
    picture: Annotated[bool, o.option(o.OUTPUT, "Draw the fit beside the file.")] = True,
    overwrite: o.Overwrite = False,
    **rig: Any,
) -> None:
    """Find a rig's camera from any mix of scenes, lasers, dark frames and a white target. Write it for --camera."""
    with logging_to_terminal():
        cassi_fast.calibrate_files(**o.passed_on(locals()))


def simulate(
    cubes: o.Cubes,
    out: o.Out,
    mask: o.Masks = None,
    camera: o.Camera = None,
    response: o.Response = None,
    format: o.Format = "mat",
    step: o.Step = None,
    offsets: o.Offsets = None,
    axis: o.Axis = None,
    mask_crop: o.MaskCrop = None,
    wavelengths: o.Wavelengths = None,
    resample: o.Resample = None,
    crop: o.CubeCrop = None,
    peak: o.Peak = None,
    band_axis: o.BandAxis = None,
    photons: Annotated[float | None, o.option("Noise", "Shot noise: the count at the brightest pixel.")] = None,
    read_noise: Annotated[float, o.option("Noise", "Gaussian noise, as a share of the brightest pixel.")] = 0.0,
    bits: Annotated[int | None, o.option("Noise", "Quantise to this many bits.")] = None,
    seed: Annotated[int, o.option("Noise", "The seed of the noise.")] = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Make the frame that a camera would record of each cube."""
    with logging_to_terminal():
        cassi_fast.simulate(**locals())


def evaluate(
    cubes: o.Cubes,
    truth: Annotated[str | None, o.option("Scores", "The true cube, or a folder with the same names.", "PATH")] = None,
    measurement: Annotated[
        str | None, o.option("Scores", "The frame, or a folder with the same names, for the residual.", "PATH")
    ] = None,
    variant: Annotated[
        Literal["standard", "benchmark"] | None,
        o.option("Scores", "benchmark: PSNR and SSIM as in the field's papers."),
    ] = None,
    iqa: Annotated[bool, typer.Option("--iqa", help="Add NIQE and MUSIQ (pyiqa).", rich_help_panel="Scores")] = False,
    mask: o.Masks = None,
    camera: o.Camera = None,
    response: o.Response = None,
    step: o.Step = None,
    offsets: o.Offsets = None,
    axis: o.Axis = None,
    mask_crop: o.MaskCrop = None,
    method: o.Method = None,
    weights: o.Weights = None,
    stages: o.Stages = None,
    scaling: o.Scaling = None,
    network: o.Network = None,
    model: o.Model = None,
    device: o.Device = None,
    precision: o.Precision = None,
    wavelengths: o.Wavelengths = None,
    resample: o.Resample = None,
    crop: o.CubeCrop = None,
    peak: o.Peak = None,
    band_axis: o.BandAxis = None,
    dark: o.Dark = None,
    bad_pixels: o.BadPixels = None,
    frame_crop: o.FrameCrop = None,
    format: Annotated[Literal["table", "csv", "json"], o.option(o.OUTPUT, "How to print the scores.")] = "table",
    out: Annotated[str | None, o.option(o.OUTPUT, "Also write the scores to a .csv or .json file.", "FILE")] = None,
    pictures: Annotated[str | None, o.option(o.OUTPUT, "Draw a sheet of each scene here.", "FOLDER")] = None,
    points: o.Points = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Score reconstructions against --truth or their --measurement.

    With only --mask, or on a TSA_simu_data folder, the cubes are scenes: each is measured, reconstructed and scored.
    """
    arguments: dict[str, Any] = locals() | {"model": o.keywords(model, scaling)}
    del arguments["format"], arguments["scaling"]
    with logging_to_terminal(stderr=format != "table"):
        try:
            _print_scores(cassi_fast.evaluate(**arguments, divide=True), format)
        except cassi_fast.BatchError as error:
            for scores in error.results:
                _print_scores(scores, format)
            raise


def _print_scores(scores: Any, format: str) -> None:
    if os.environ.get("RANK", "0") != "0":  # under torchrun, all the processes have them
        return
    if format == "table":
        rich.print(scores.table())
    else:
        print(scores.csv() if format == "csv" else scores.json(), end="")


def convert(
    cubes: o.Cubes,
    out: Annotated[str, o.option(o.OUTPUT, "A file (.mat, .npy, .npz, .tif, .hdr, .png), or a folder.", "PATH")],
    format: Annotated[
        Literal["mat", "npy", "npz", "tif", "envi", "png"], o.option(o.OUTPUT, "The format of files in a folder.")
    ] = "mat",
    wavelengths: o.Wavelengths = None,
    resample: o.Resample = None,
    crop: o.CubeCrop = None,
    peak: o.Peak = None,
    band_axis: o.BandAxis = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write cubes in another format, cropped or resampled, or as sRGB pictures."""
    with logging_to_terminal():
        cassi_fast.convert(**locals())
