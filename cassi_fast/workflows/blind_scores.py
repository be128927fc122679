"""Scores that need no truth: NIQE and MUSIQ of the sRGB rendering, by pyiqa."""

import contextlib
import sys
from collections.abc import Callable

import torch

from cassi_fast import plots
from cassi_fast.io import Cube


def blind_judges(device: str | None) -> dict[str, Callable[[Cube], float]]:
    try:
        import pyiqa
    except ImportError as error:
        raise ImportError(f"--iqa needs pyiqa ({error}); install the extra with `pip install '.[iqa]'`") from error

    def judge(name: str) -> Callable[[Cube], float]:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # its progress would end up in the CSV
                model = pyiqa.create_metric(name.lower(), device=device)
        except OSError as error:
            raise OSError(f"pyiqa could not fetch the weights of {name} ({error})") from error

        def score(cube: Cube) -> float:
            if not plots.is_true_colour(cube.wavelengths):
                raise ValueError("--iqa scores the sRGB rendering, which needs visible --wavelengths")
            return float(model(torch.from_numpy(plots.srgb(cube.data, cube.wavelengths)).permute(2, 0, 1)[None] / 255))

        return score

    return {name: judge(name) for name in ("NIQE", "MUSIQ")}
