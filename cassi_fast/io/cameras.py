"""Camera files: a mask with its dispersion and wavelengths, as safetensors."""

import json
from pathlib import Path

import safetensors
import safetensors.torch

from cassi_fast.physics.camera import CASSI

from .atomic import atomic_write, check_suffix
from .reading import Source

SUFFIX = ".safetensors"
HEADER, FORMAT_VERSION = "cassi_fast_camera", 1
SETTINGS = ("offsets", "axis", "sheared", "wavelengths")


def write_camera(path: Source, camera: CASSI, *, overwrite: bool = False) -> None:
    check_suffix(Path(path), [SUFFIX])
    header = {"format_version": FORMAT_VERSION} | {name: getattr(camera, name) for name in SETTINGS}
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in camera.state_dict().items()}
    with atomic_write(path, overwrite=overwrite) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {HEADER: json.dumps(header)}))


def holds_camera(path: Source) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return HEADER in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def read_camera(path: Source) -> CASSI:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file")
    if not holds_camera(path):
        raise ValueError(f"{path}: expected a camera file from `calibrate` or `cf.save`, got a damaged or other file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, names = json.loads(file.metadata()[HEADER]), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {header['format_version']}, and this release reads {FORMAT_VERSION}")
        return CASSI(tensors["mask"], blind=tensors.get("blind"), **{name: header[name] for name in SETTINGS})
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: expected a whole description of a camera, got another ({error})") from error
