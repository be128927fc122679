"""ENVI: a text header beside a file of raw values."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .siblings import beside, namesakes
from .stored import Contents, Stored

DATA_SUFFIXES = (".img", "", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".cube")  # ours comes first
WAVELENGTH_UNITS = re.compile(r"[^mc]m|nanomet.*|micro.*", re.IGNORECASE)  # their size tells nm from µm
TYPES = {"1": "u1", "2": "i2", "3": "i4", "4": "f4", "5": "f8", "12": "u2", "13": "u4", "14": "i8", "15": "u8"}
AXES = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}  # of (H, W, L), in the file's order
FIELD = re.compile(r"^([^=\n]+)=(\s*\{[^}]*\}?|.*)", re.MULTILINE)
HEADER_LIMIT, SAMPLE_VALUES = 2**24, 2**16


@dataclass(frozen=True)
class Header:
    """``shape`` is (H, W, L)."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: np.dtype
    states_byte_order: bool
    offset: int
    full_scale: float | None
    wavelengths: list[float]

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def _fields(path: Path) -> dict[str, str]:
    """Spectral Python's parser drops, without an error, a list that starts on the next line or ends in a comma."""
    if path.stat().st_size > HEADER_LIMIT:
        raise ValueError(f"expected an ENVI header of at most {HEADER_LIMIT >> 20} MB")
    # Cameras write ° and µ in Windows code pages.
    text = re.sub(r"(?m)^[ \t]*;.*", "", path.read_text("utf-8-sig", "replace"))
    if not text.lstrip().startswith("ENVI"):
        raise ValueError('expected an ENVI header, which starts with "ENVI"')
    pairs = [(" ".join(name.lower().split()), value.strip()) for name, value in FIELD.findall(text)]
    fields, (name, value) = dict(pairs), pairs[-1] if pairs else ("", "")
    last_line = text.rpartition("\n")[2].strip()
    is_open = (value.startswith("{") and not value.endswith("}")) or (name == "wavelength" and not value)
    announced = name == "wavelength units" and value.lower() not in ("unknown", "index") and "wavelength" not in fields
    if is_open or (last_line and not {"=", "}"} & set(last_line)) or (announced and fields.get("bands") != "1"):
        raise ValueError(f"the header is cut short, in or after its {name or 'first line'}")
    return {name: value.strip("{}").strip() for name, value in fields.items()}


def read_header(path: Path) -> Header:
    fields = _fields(path)

    def field(name: str, pattern: str, expected: str, default: str | None = None) -> str:
        value = fields.get(name, default)
        if value is None or not re.fullmatch(pattern, value := value.lower()):
            raise ValueError(f"expected the header's {name} to be {expected}, got {value or 'none'}"[:200])
        return value

    number = r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
    shape = tuple(int(field(name, r"0*[1-9]\d*", "a positive number")) for name in ("lines", "samples", "bands"))
    kind = TYPES[field("data type", "|".join(TYPES), f"that of real numbers ({', '.join(TYPES)})")]
    order = "<>"[int(field("byte order", "[01]", "0 or 1", "0"))]
    axes = AXES[field("interleave", "|".join(AXES), "bsq, bil or bip", "bsq" if shape[2] == 1 else None)]
    offset = int(field("header offset", r"\d+", "a number of bytes", "0"))
    for name in ("file compression", "major frame offsets", "minor frame offsets"):
        field(name, r"[0,\s]*", "0", "0")
    scale = float(field("reflectance scale factor", number, "a positive number", "1"))
    if not 0 < scale < math.inf:
        raise ValueError(f"expected the header's reflectance scale factor to be a positive number, got {scale:g}")

    wavelengths = []
    units = fields.get("wavelength units", "")
    if "wavelength" in fields and (units.lower() in ("", "unknown") or WAVELENGTH_UNITS.fullmatch(units)):
        listed = field("wavelength", r"[-+\de.,\s]*", "a list of numbers")
        wavelengths = [float(entry) for entry in listed.replace(",", " ").split()]
    full_scale = scale if "reflectance scale factor" in fields else None
    return Header(shape, axes, np.dtype(order + kind), "byte order" in fields, offset, full_scale, wavelengths)


def _is_header(file: Path) -> bool:
    return file.suffix.lower() == ".hdr"


def header_of(data: Path) -> Path | None:
    """NAME.img.hdr or NAME.hdr."""
    exact = beside(data, data.name, ".hdr") or beside(data, data.stem, ".hdr")
    return exact or next(iter(namesakes(data, data.stem, _is_header) or namesakes(data, data.name, _is_header)), None)


def data_of(header: Path) -> Path | None:
    """The file of the header's name that has a usual suffix, or else the only one of just the promised size."""
    usual = (file for suffix in DATA_SUFFIXES if (file := beside(header, header.stem, suffix)))
    taken = []
    for file in usual:
        if file.name == header.stem or not beside(file, file.name, ".hdr"):
            return file
        taken.append(file)  # NAME.dat is hardly NAME.hdr's if there is a NAME.dat.hdr
    if taken:
        return taken[0]
    size = read_header(header).file_size

    def fits(file: Path) -> bool:
        return not _is_header(file) and (file.suffix.lower() in DATA_SUFFIXES or file.stat().st_size == size)

    fitting = namesakes(header, header.stem, fits)
    if len(fitting) > 1:
        raise ValueError(f"the data could be {' or '.join(file.name for file in fitting)}; name that file instead")
    return fitting[0] if fitting else None


def envi_files(path: Path) -> list[Path]:
    """The header and the data file, given either, as far as they can be found."""
    with suppress(ValueError):  # reading will say what is wrong
        if other := data_of(path) if _is_header(path) else header_of(path):
            return [path, other]
    return [path]


def check_shadows_nothing(header: Path) -> None:
    """Refuse a new header that would be taken for that of an existing cube."""
    if header.exists():
        return
    data = beside(header, header.stem, "")
    if present := beside(header, header.stem, ".hdr") or (data and header_of(data)):
        raise ValueError(f"{header} would take the place of the header {present.name}; choose another output")


def open_envi(path: Path) -> Contents:
    is_header = _is_header(path)
    if (header_file := path if is_header else header_of(path)) is None:
        raise ValueError("expected ENVI's .hdr file beside it")
    header = read_header(header_file)
    if (data := data_of(path) if is_header else path) is None:
        raise ValueError(f"expected ENVI's data file beside it, with the same name and {header.file_size} bytes")
    if (size := data.stat().st_size) < header.file_size:
        raise ValueError(f"its header promises {header.file_size} bytes, but {data.name} has {size}")

    def fetch() -> np.ndarray:
        values = np.fromfile(data, header.dtype, math.prod(header.shape), offset=header.offset)
        if not header.states_byte_order and _looks_swapped(values):
            raise ValueError('the header states no byte order, and the values look big-endian; add "byte order = 1"')
        return values.reshape(np.take(header.shape, header.axes)).transpose(np.argsort(header.axes))

    contents = {"image": Stored(header.shape, fetch, -1, True, header.full_scale)}
    return contents | ({"wavelengths": Stored.of(header.wavelengths)} if header.wavelengths else {})


def _looks_swapped(values: np.ndarray) -> bool:
    """Images are smooth, but with their bytes the wrong way round they are noise."""
    middle = values[max(0, len(values) // 2 - SAMPLE_VALUES // 2) :][:SAMPLE_VALUES]
    if len(middle) < 100:
        return False
    as_read, swapped = (middle.view(f"{order}i{values.itemsize}").astype(float) for order in "<>")
    return bool(2 * np.diff(swapped).std() * as_read.std() < np.diff(as_read).std() * swapped.std())


def write_envi(path: Path, data: np.ndarray, wavelengths: Sequence[float] | None) -> None:
    """A frame or a cube (L, H, W). The fields that may be missing come first, so that no cut goes unnoticed."""
    bands, lines, samples = (1, *data.shape)[-3:]
    codes = {kind: code for code, kind in TYPES.items()}
    if (kind := data.dtype.str[1:]) not in codes:
        raise ValueError(f"expected real numbers, got {data.dtype}")
    fields: dict[str, object] = {"file type": "ENVI Standard", "header offset": 0, "byte order": 0}
    if wavelengths:
        fields |= {"wavelength units": "Nanometers", "wavelength": f"{{{', '.join(map(str, wavelengths))}}}"}
    fields |= {"samples": samples, "lines": lines, "bands": bands, "data type": codes[kind], "interleave": "bsq"}
    path.write_text("ENVI\n" + "".join(f"{name} = {value}\n" for name, value in fields.items()), "ascii")
    path.with_suffix(".img").write_bytes(np.ascontiguousarray(data, f"<{kind}").data)
