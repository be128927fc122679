"""Finds the shapes of results before the arguments have been computed. Every call asks again, so answers are kept."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from .graph import Operand, is_per_sample, size_at, step
from .items import Form

Spec = tuple[torch.Size, torch.dtype, torch.device]
Settings = tuple[tuple[str, Any], ...]


@functools.lru_cache(2**14)
def of_step(kind: str, settings: Settings, images: int, *specs: Spec) -> tuple[Form, Spec] | None:
    """The step on so many images and then its weights, and its result. None if the kernels do not take such tensors."""
    first, widest, home = specs[0]
    for position, (shape, dtype, device) in enumerate(specs):
        if device != home or not dtype.is_floating_point:
            raise ValueError(f"expected floats on {home}, got {dtype} on {device}")
        if position >= images:
            if not 0 < len(shape) < 6 or (is_per_sample(len(shape)) and shape[0] != first[0]):
                raise ValueError(f"expected a weight for a batch of {first[0]}, got {tuple(shape)}")
        elif len(shape) != 4:
            raise ValueError(f"expected images (B, C, H, W), got {tuple(shape)}")
        elif (shape[0], *shape[2:]) != (first[0], *first[2:]):
            raise ValueError(f"expected images of one size, got {tuple(first)} and {tuple(shape)}")
        else:
            widest = torch.promote_types(widest, dtype)
    if any(dtype not in backends.KERNEL_DTYPES for _, dtype, _ in specs) or any(0 in s[0] for s in specs[:images]):
        return None

    weights = [(shape[is_per_sample(len(shape)) :], is_per_sample(len(shape))) for shape, _, _ in specs[images:]]
    counts = tuple(int(shape[1]) for shape, _, _ in specs[:images])
    form = _form(kind, settings, widest, counts, *(Operand(0, tuple(map(int, axes)), each) for axes, each in weights))
    (batch, _, height, width), level = first, form.node.level
    if level > 0 and (height % 2**level or width % 2**level):
        raise ValueError(f"expected sizes divisible by {2**level}, got {height} × {width}")
    axes = form.node.shape or (form.node.channels, size_at(height, level), size_at(width, level))
    return form, (torch.Size([batch, *axes]), form.dtype, home)


@functools.lru_cache(2**14)
def _form(kind: str, settings: Settings, dtype: torch.dtype, counts: tuple[int, ...], *weights: Operand) -> Form:
    operands: dict[str, Any] = dict(zip(("weight", "bias"), weights, strict=False))
    node = step(kind, *(step("load", channels=count) for count in counts), **operands, **dict(settings))
    return Form(node, torch.float32 if node.is_sum else dtype)


class Results(NamedTuple):
    specs: list[Spec]
    container: Any  # the type of the sequence that holds them, if any
    has_views: bool


@functools.lru_cache(2**12)
def of_call(function: Callable[..., Any], is_ours: bool, *arguments: Spec | int) -> Results | None:
    """None if only the call itself can tell: it needs the values, or gives something other than tensors.

    A function that ``is_ours`` is known to work on small tensors, and is tried on zeros: the first arithmetic on the
    meta device imports torch's compiler, which takes a second.
    """
    home, trial = next(spec[2] for spec in arguments if isinstance(spec, tuple)), "cpu" if is_ours else "meta"
    with torch.inference_mode(False), torch.no_grad(), backends.backend("torch"):
        blanks = [torch.zeros(a[0], dtype=a[1], device=trial) if isinstance(a, tuple) else a for a in arguments]
        try:
            results = function(*blanks)
        except Exception:  # if the arguments are wrong, the real call says so
            return None
    container = type(results) if isinstance(results, tuple | list) else None
    found = results if container else [results]
    if not all(isinstance(result, Tensor) and result.device.type == trial for result in found):
        return None
    has_views = any(blank is result or blank is result._base for result in found for blank in blanks)
    return Results([(result.shape, result.dtype, home) for result in found], container, has_views)
