"""Camera files: one camera, or the views of one rig, as safetensors.

The metadata hold a JSON header with a list of ``views``, each a ``kind`` and its constructor's keywords, and whether
they were saved ``as_list``. View n's tensors are named "n.mask" and so on. A ``sensor`` has its shape and origin
there, and the tensors "n.sensor.dark" and "n.sensor.bad". Format 1 was one view without that frame.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from cassi_fast.physics.camera import CASSI
from cassi_fast.physics.sensor import Sensor
from cassi_fast.physics.side_camera import SideCamera

from .atomic import atomic_write, check_suffix
from .reading import Source

View = CASSI | SideCamera

SUFFIX = ".safetensors"
HEADER, FORMAT_VERSION = "cassi_fast_camera", 2
KINDS: dict[str, type[View]] = {"coded": CASSI, "side": SideCamera}


def write_camera(path: Source, camera: View | Sequence[View], *, overwrite: bool = False) -> None:
    check_suffix(Path(path), [SUFFIX])
    views = list(camera) if isinstance(camera, Sequence) else [camera]
    if not views:
        raise ValueError("expected at least one camera, got an empty list")
    header = {
        "format_version": FORMAT_VERSION,
        "as_list": isinstance(camera, Sequence),
        "views": [_description(view) for view in views],
    }
    tensors = {
        f"{index}.{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for index, view in enumerate(views)
        for name, tensor in _tensors(view).items()
        if tensor is not None
    }
    with atomic_write(path, overwrite=overwrite) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {HEADER: json.dumps(header)}))


def holds_camera(path: Source) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return HEADER in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def read_views(path: Source) -> View | list[View]:
    """What was written: a camera, or a list of them."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file")
    if not holds_camera(path):
        raise ValueError(f"{path}: expected a camera file from `calibrate` or `cf.save`, got a damaged or other file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, names = json.loads(file.metadata()[HEADER]), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if (version := header.pop("format_version")) == 1:
            return CASSI(**tensors, **header)
        if version != FORMAT_VERSION:
            raise ValueError(f"its format is {version}, and this release reads up to {FORMAT_VERSION}")
        views = [_view(description, tensors, f"{index}.") for index, description in enumerate(header["views"])]
        if not views:
            raise ValueError("it has no view")
        return views if header["as_list"] else views[0]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: expected a whole description of a camera, got another ({error})") from error


def read_camera(path: Source) -> CASSI:
    """The file's only view, which has to be a coded one."""
    views = read_views(path)
    camera, *others = views if isinstance(views, list) else [views]
    if others or not isinstance(camera, CASSI):
        found = f"{1 + len(others)} views" if others else "a side camera"
        raise ValueError(f"{path}: expected one coded camera, got {found}")
    return camera


def _tensors(view: View) -> dict[str, Tensor | None]:
    if isinstance(view, SideCamera):
        return {"response": view.response}
    raw = {"sensor.dark": view.sensor.dark, "sensor.bad": view.sensor.bad} if view.sensor else {}
    return {"mask": view.mask, "blind": view.blind} | raw


def _description(view: View) -> dict[str, Any]:
    if isinstance(view, CASSI) and (sensor := view.sensor):
        return _description(view.replaced(sensor=None)) | {"sensor": {"shape": sensor.shape, "origin": sensor.origin}}
    for kind, form in KINDS.items():
        if isinstance(view, form):
            return {"kind": kind} | (view.settings() if isinstance(view, CASSI) else {})
    raise TypeError(f"expected a CASSI or a SideCamera, got {type(view).__name__}")


def _view(description: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> View:
    own: dict[str, Any] = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
    if place := description.pop("sensor", None):
        own["sensor"] = Sensor(**place, dark=own.pop("sensor.dark", None), bad=own.pop("sensor.bad", None))
    return KINDS[description.pop("kind")](**own, **description)
