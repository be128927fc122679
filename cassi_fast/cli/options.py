"""Options that several commands share, and how their text is read."""

import contextlib
import inspect
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

CAMERA, METHOD, RAW, CUBES, OUTPUT = "Camera", "Method", "Raw frames", "Cubes", "Output"
BENCH = "Calibration frames"
MOST_BANDS = 10_000


def _numbers(text: str, **reading: Any) -> tuple[float, ...]:
    """``1,2.5,4``, ``FIRST:LAST:STEP``, ``benchmark``, or a file that holds such a list."""
    from cassi_fast.io import BENCHMARK_WAVELENGTHS, lists

    if text == "benchmark":
        return BENCHMARK_WAVELENGTHS
    if not re.fullmatch(r"[-+\d\s.,;:eE\[\]]+", text):
        return lists.read_numbers(text, **reading)
    if ":" not in text:
        return lists.parse_numbers(text)
    with contextlib.suppress(ValueError, ArithmeticError):
        first, last, step = map(float, text.split(":"))
        if 1 <= (count := int((last - first) / step + 1e-9) + 1) <= MOST_BANDS:
            return tuple(first + index * step for index in range(count))
    raise ValueError(f"expected FIRST:LAST:STEP, such as 400:700:10, got {text!r}")


def offsets(text: str) -> tuple[float, ...]:
    return _numbers(text, names=["offsets"])


def wavelengths(text: str) -> tuple[float, ...]:
    from cassi_fast.io.cube import in_nanometres
    from cassi_fast.io.lists import FromFile, from_file

    given = _numbers(text)
    return from_file(in_nanometres(given), given.source) if isinstance(given, FromFile) else in_nanometres(given)


def value_of(text: str) -> Any:
    """A number, a truth value or a comma-separated list of them; anything else is a word. Brackets make a list."""
    try:
        values = tomllib.loads(f"values = [{text.lower().strip('[]')}]")["values"]
    except tomllib.TOMLDecodeError:
        return text
    return values[0] if len(values) == 1 and not text.startswith("[") else values


def keywords(settings: list[str] | None, scaling: str | None = None) -> dict[str, Any]:
    """A model's keywords from ``NAME=VALUE``. Its two lists are written as in the other options."""
    found: dict[str, Any] = {} if scaling is None else {"scaling": scaling}
    for setting in settings or ():
        name, separator, text = setting.partition("=")
        if not separator:
            raise ValueError(f"expected --model NAME=VALUE, got {setting!r}")
        found[name] = {"offsets": offsets, "wavelengths": wavelengths}.get(name, value_of)(text)
    return found


def crop(text: str) -> tuple[slice, slice]:
    match = re.fullmatch(r"(\d*):(\d*),(\d*):(\d*)", text.replace(" ", ""))
    if match is None:
        raise ValueError(f"expected a crop as TOP:BOTTOM,LEFT:RIGHT, such as 128:384,128:384, got {text!r}")
    top, bottom, left, right = (int(end) if end else None for end in match.groups())
    return slice(top, bottom), slice(left, right)


def points(text: str) -> list[tuple[int, int]]:
    if not re.fullmatch(r"\d+,\d+([; ]+\d+,\d+)*", text.strip()):
        raise ValueError(f"expected points as 'ROW,COLUMN ROW,COLUMN', got {text!r}")
    return [(int(row), int(column)) for row, column in re.findall(r"(\d+),(\d+)", text)]


def option(panel: str, help: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, **settings)


def parsed(panel: str, help: str, metavar: str, parse: Any) -> Any:
    """An option whose text goes through ``parse``. typer's own ``parser=`` would drop the error's message."""
    return option(panel, help, metavar, callback=lambda text: None if text is None else parse(text), parser=str)


def list_option(panel: str, help: str, parse: Any) -> Any:
    return parsed(panel, f"{help} A,B,C…, FIRST:LAST:STEP or a file.", "LIST", parse)


def crop_option(panel: str, what: str) -> Any:
    return parsed(panel, f"Keep these rows and columns of {what}, such as 128:384,128:384.", "ROWS,COLUMNS", crop)


Cubes = Annotated[list[str], typer.Argument(metavar="CUBE", help="Cube files, folders of bands, or folders of these.")]
MASK = option(CAMERA, "The coded aperture: 2-D, per band, or sheared.", "FILE")
Masks = Annotated[
    list[str] | None,
    option(CAMERA, "The coded aperture: 2-D, per band, or sheared. Repeat it for several shots.", "FILE"),
]
Response = Annotated[
    list[str] | None, option(CAMERA, "A side camera's response: a row for each band or wavelength.", "FILE")
]
Camera = Annotated[str | None, option(CAMERA, "A file from calibrate, instead of the mask and its geometry.", "FILE")]
Bands = Annotated[int | None, option(CAMERA, "The number of bands.", min=1, max=MOST_BANDS)]
Step = Annotated[float | None, option(CAMERA, "Pixels between neighbouring bands; may be negative or fractional.")]
Offsets = Annotated[Any, list_option(CAMERA, "Each band's shift in pixels, instead of --step:", offsets)]
Axis = Annotated[Literal["width", "height"] | None, option(CAMERA, "The direction of the dispersion (default: width).")]
MaskCrop = Annotated[Any, crop_option(CAMERA, "the mask")]
Wavelengths = Annotated[Any, list_option(CUBES, "The bands' wavelengths in nm: benchmark,", wavelengths)]
Resample = Annotated[Any, list_option(CUBES, "Interpolate to these wavelengths: benchmark,", wavelengths)]
BandAxis = Annotated[int | None, option(CUBES, "The axis of the bands in 3-D files, where their shape leaves it open.")]
Peak = Annotated[float | None, option(CUBES, "The value that stands for 1 (default: 255 or 65535 for 8 or 16 bits).")]
CubeCrop = Annotated[Any, crop_option(CUBES, "the scenes")]
Method = Annotated[
    str | None,
    option(METHOD, "spectral-tv, gap-tv, admm-tv, twist or a network (default: the best that fits).", "NAME"),
]
Weights = Annotated[Path | None, option(METHOD, "A checkpoint, ours or a published one.", "FILE")]
Stages = Annotated[int | None, option(METHOD, "The stages of a published checkpoint that does not record them.")]
Scaling = Annotated[
    Literal["none", "peak", "mean"] | None,
    option(METHOD, "How frames are scaled for a published checkpoint that does not record it."),
]
Network = Annotated[str | None, option(METHOD, "The class of your own network in --weights.", "MODULE:CLASS")]
Model = Annotated[list[str] | None, option(METHOD, "A keyword of it that the file does not record.", "NAME=VALUE")]
Device = Annotated[str | None, option(METHOD, "cpu, cuda, cuda:1… (default: a GPU if there is one).", "NAME")]
Precision = Annotated[Literal["float32", "float16", "bfloat16"] | None, option(METHOD, "A network's precision.")]
Wait = Annotated[
    bool,
    typer.Option(
        "--wait-for-kernels",
        help="On a GPU, wait for kernels that have yet to compile, so that even a first run repeats bit for bit.",
        rich_help_panel=METHOD,
    ),
]
Dark = Annotated[str | None, option(RAW, "A dark frame to subtract, or a stack or folder of them.", "PATH")]
BadPixels = Annotated[str | None, option(RAW, "An image that is non-zero at the pixels to leave out.", "FILE")]
FrameCrop = Annotated[Any, crop_option(RAW, "the frames")]
Out = Annotated[str, option(OUTPUT, "A file (.mat, .npy, .npz, .tif, .hdr), or a folder for many inputs.", "PATH")]
Format = Annotated[Literal["mat", "npy", "npz", "tif", "envi"], option(OUTPUT, "The format of files in a folder.")]
Points = Annotated[Any, parsed(OUTPUT, "Where the spectra are taken.", "'ROW,COLUMN …'", points)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.", rich_help_panel=OUTPUT)]


def _rig(
    mask: Annotated[str | None, MASK] = None,
    camera: Camera = None,
    bands: Bands = None,
    step: Step = None,
    offsets: Offsets = None,
    axis: Axis = None,
    mask_crop: MaskCrop = None,
    wavelengths: Wavelengths = None,
    band_axis: BandAxis = None,
    dark: Dark = None,
    bad_pixels: BadPixels = None,
    crop: FrameCrop = None,
) -> None:
    """The flags for the fields of `workflows.captures.Rig`."""


def with_rig(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of a camera and its raw frames, in place of its ``**rig``."""
    *own, _ = inspect.signature(command).parameters.values()
    names = {parameter.name for parameter in own}
    added = [parameter for name, parameter in inspect.signature(_rig).parameters.items() if name not in names]
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command


def passed_on(arguments: dict[str, Any]) -> dict[str, Any]:
    """The ``locals()`` of a command `with_rig`, as keywords."""
    return {name: value for name, value in arguments.items() if name != "rig"} | arguments["rig"]
