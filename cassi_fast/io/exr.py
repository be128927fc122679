"""OpenEXR with a channel for each band."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from .stored import Contents, Stored

NUMBER = r"\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"
# KAIST's "w420nm", the "S0.550,5nm" and "T.550nm" of Fichet, Pacanowski and Wilkie (2021), or "400.00-410.00nm".
BAND = re.compile(rf"((?:.*\.)?(?:S[0-3]|T)(?=\.)|\D*?)[._ ]?({NUMBER})(?:-({NUMBER}))? ?([nuµ]?)m")
NANOMETRES = {"n": 1, "u": 1e3, "µ": 1e3, "": 1e9}


def open_exr(path: Path) -> Contents:
    """Each layer of bands is a cube. In a file without any, each channel is an image."""
    import OpenEXR

    def fetch(names: list[str]) -> np.ndarray:
        with path.open("rb") as stream, OpenEXR.File(stream, separate_channels=True) as file:
            if not file.parts:  # the library leaves out what it cannot decode
                raise ValueError("the file is cut short or damaged")
            return np.stack([file.channels()[name].pixels for name in names])

    with path.open("rb") as stream, OpenEXR.File(stream, header_only=True) as file:
        names = [channel.name for channel in file.header()["channels"]]
        (left, top), (right, bottom) = (corner.tolist() for corner in file.header()["dataWindow"])
    plane = bottom - top + 1, right - left + 1

    layers = defaultdict(list)
    for name in names:
        if band := BAND.fullmatch(name):
            ends = [float(end.replace(",", ".")) for end in band.group(2, 3) if end]
            layers[band[1] or "bands"].append((NANOMETRES[band[4]] * sum(ends) / len(ends), name))
    if not layers:
        return {name: Stored(plane, lambda name=name: fetch([name])[0]) for name in names}  # type: ignore[misc]
    contents = {}
    for layer, bands in layers.items():
        wavelengths, channels = zip(*sorted(bands), strict=True)
        contents[layer] = Stored((len(bands), *plane), partial(fetch, list(channels)), 0, True)
        contents[f"{layer}/wavelengths"] = Stored.of(wavelengths)
    return contents
