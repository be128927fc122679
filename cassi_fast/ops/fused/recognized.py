"""The torch functions, methods and operators that become steps. With other arguments they stay plain calls."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import backends
from . import steps
from .tape import Tape
from .values import RECOGNIZED, Value

Rule = Callable[..., Any]


def _is_image(x: Any) -> bool:
    return (
        isinstance(x, Value | Tensor) and x.dtype in backends.KERNEL_DTYPES and len(x.shape) == 4 and 0 not in x.shape
    )


def _rule(*names: str, in_place: tuple[str, ...] = ()) -> Callable[[Rule], Rule]:
    """A rule takes the tape and the call's arguments. It returns None, or refuses them, if no step does the same."""

    def register(rule: Rule) -> Rule:
        for home, name in itertools.product((torch, torch.nn.functional, Tensor), names + in_place):
            if hasattr(home, name):
                RECOGNIZED[getattr(home, name)] = functools.partial(_apply, rule, name in in_place)
        return rule

    return register


def _apply(rule: Rule, in_place: bool, tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "inplace" in kwargs:
        in_place, kwargs = kwargs["inplace"], {name: value for name, value in kwargs.items() if name != "inplace"}
    if not args:
        return None
    x = args[0]
    if in_place and not (isinstance(x, Value) and x.tape is tape and not x.is_shared):
        return None
    try:
        result = rule(tape, *args, **kwargs)
    except (TypeError, ValueError):
        return None
    if not in_place or result is None:
        return result
    if x.tape is not tape or (result.shape, result.dtype) != (x.shape, x.dtype):
        return None
    x.slot = result.slot  # nothing else can see the old values
    return x


def _map(tape: Tape, kind: str, x: Any, **settings: Any) -> Any:
    return tape.step(kind, (x,), (), tuple(settings.items())) if _is_image(x) else None


# Arithmetic


def _is_number(x: Any) -> bool:
    """One that float32 holds, and its reciprocal too."""
    return isinstance(x, int | float) and (x == 0 or 1e-37 < abs(x) < 1e37)


def _fits(own: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Whether a shape broadcasts to an image's batch and size, and either's channels to the other's."""
    fits_pixels = len(own) == 4 and all(own[axis] in (image[axis], 1) for axis in (0, 2, 3))
    return fits_pixels and (own[1] == image[1] or 1 in (own[1], image[1]))


def _combine(tape: Tape, kind: str, a: Any, b: Any) -> Any:
    """a + b, a · b or a / b, where one is an image and the other a number or broadcasts to its size."""
    if type(a) is type(b) is Value and a.spec == b.spec:  # by far the commonest case
        return tape.step(kind, (a, b)) if len(a.spec[0]) == 4 else None
    if _is_number(b) and kind == "divide":
        return _map(tape, "times", a, factor=1 / b) if b else None
    if _is_number(a) and kind == "divide":
        inverse = _map(tape, "reciprocal", b)
        return inverse if inverse is None or a == 1 else _map(tape, "times", inverse, factor=float(a))
    if _is_number(a) or _is_number(b):
        image, number = (b, a) if _is_number(a) else (a, b)
        return _map(tape, "plus" if kind == "add" else "times", image, factor=float(number))
    if not all(isinstance(x, Value | Tensor) and x.dtype in backends.KERNEL_DTYPES for x in (a, b)):
        return None
    sizes = [(1,) * (4 - len(shape)) + tuple(shape) for shape in (a.shape, b.shape)]
    is_first = _is_image(a) and _fits(sizes[1], sizes[0])
    if not (is_first or (_is_image(b) and _fits(*sizes))):
        return None
    (image, other), (size, own) = ((a, b), sizes) if is_first else ((b, a), sizes[::-1])
    if other.ndim < 4 or (own[0], *own[2:]) != (size[0], *size[2:]):
        keeps_type = other.ndim == 0 or torch.promote_types(image.dtype, other.dtype) is image.dtype
        if own[2:] == (1, 1) and own[1] <= size[1] and keeps_type and kind != "divide":
            weight = other.reshape(-1).expand(size[1]) if own[0] == 1 else other.flatten(1).expand(-1, size[1])
            return tape.step("convolve" if kind == "multiply" else "offset", (image,), (weight,))
        other = other.to(image.dtype) if other.ndim == 0 else other
        other = other.expand(size[0], own[1], *size[2:])
    pair = (image, other) if is_first else (other, image)
    return tape.step(kind, pair if kind == "divide" or sizes[0][1] >= sizes[1][1] else pair[::-1])


def _binary(kind: str, tape: Tape, a: Any, b: Any, /) -> Any:
    return _combine(tape, kind, a, b)


def _reflected(kind: str, tape: Tape, b: Any, a: Any, /) -> Any:
    return _combine(tape, kind, a, b)


for _kind, _name, _operator in ("add", "add", "add"), ("multiply", "mul", "mul"), ("divide", "div", "truediv"):
    _rule(_name, f"__{_operator}__", in_place=(f"{_name}_", f"__i{_operator}__"))(functools.partial(_binary, _kind))
    _rule(f"__r{_operator}__")(functools.partial(_reflected, _kind))


@_rule("sub", "__sub__", in_place=("sub_", "__isub__"))
def _sub(tape: Tape, a: Any, b: Any) -> Any:
    fits = all(_is_number(x) or (isinstance(x, Value | Tensor) and x.dtype.is_floating_point) for x in (a, b))
    return _combine(tape, "add", a, -b) if fits and (_is_image(a) or _is_image(b)) else None


_rule("__rsub__", "rsub")(lambda tape, b, a: _sub(tape, a, b))
_rule("neg", "__neg__")(lambda tape, x: _map(tape, "times", x, factor=-1.0))
_rule("square")(lambda tape, x: _combine(tape, "multiply", x, x))
_rule("pow", "__pow__")(lambda tape, x, n: _combine(tape, "multiply", x, x) if _is_number(n) and n == 2 else None)


# Activations


def _activation(kind: str, tape: Tape, x: Any) -> Any:
    return _map(tape, kind, x)


for _kind in ("relu", "silu", "sigmoid", "tanh", "sqrt", "rsqrt", "reciprocal"):
    _rule(_kind, in_place=(f"{_kind}_",))(functools.partial(_activation, _kind))
_rule("hardsigmoid")(functools.partial(_activation, "hard_sigmoid"))
_rule("gelu")(lambda tape, x, approximate="none": _map(tape, "gelu", x) if approximate == "none" else None)
_rule("leaky_relu")(lambda tape, x, negative_slope=0.01: _map(tape, "leaky_relu", x, factor=float(negative_slope)))
_rule("dropout", "dropout2d")(lambda tape, x, p=0.5, training=True: None if training and p else x)


@_rule("softmax")
def _softmax(tape: Tape, x: Any, dim: int, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
    return _map(tape, "softmax", x) if dim in (1, -3) and dtype is None else None


# Channels


def _slice(tape: Tape, x: Any, start: int, stop: int) -> Any:
    if (start, stop) == (0, x.shape[1]):
        return x
    if (part := _map(tape, "slice", x, start=int(start), channels=int(stop - start))) is not None:
        x.is_shared = x.is_split = part.is_shared = part.is_split = True
    return part


@_rule("__getitem__")
def _index(tape: Tape, x: Any, index: Any) -> Any:
    if not (type(index) is tuple and 2 <= len(index) <= 4 and all(isinstance(part, slice) for part in index)):
        return None
    if not (isinstance(x, Value) and _is_image(x)) or any(part != slice(None) for part in (index[0], *index[2:])):
        return None
    start, stop, stride = index[1].indices(x.shape[1])
    return _slice(tape, x, start, stop) if stride == 1 else None


@_rule("split")
def _split(tape: Tape, x: Any, sizes: Any, dim: int = 0) -> Any:
    if not _is_image(x) or dim not in (1, -3):
        return None
    count = x.shape[1]
    stops = [*range(sizes, count, sizes), count] if isinstance(sizes, int) else list(itertools.accumulate(sizes))
    parts = tuple(_slice(tape, x, start, stop) for start, stop in itertools.pairwise([0, *stops]))
    return parts if stops[-1] == count and all(part is not None for part in parts) else None


@_rule("chunk")
def _chunk(tape: Tape, x: Any, chunks: int, dim: int = 0) -> Any:
    return _split(tape, x, int(-(-x.shape[1] // chunks)), dim) if _is_image(x) and chunks > 0 else None


@_rule("cat", "concat", "concatenate")
def _concat(tape: Tape, parts: Any, dim: int = 0) -> Any:
    return tape.step("concat", tuple(parts)) if dim in (1, -3) and all(map(_is_image, parts)) else None


_rule("pixel_shuffle")(lambda tape, x, n: steps.shuffle(x, n) if _is_image(x) and n in (2, 4) else None)
_rule("pixel_unshuffle")(lambda tape, x, n: steps.unshuffle(x, n) if _is_image(x) and n in (2, 4) else None)


# Sums and means


def _reduce(is_mean: bool, tape: Tape, x: Any, dim: Any, keepdim: bool = False) -> Any:
    axes = sorted(axis + 4 * (axis < 0) for axis in ([dim] if isinstance(dim, int) else dim))
    if axes == [1] and keepdim and (total := _map(tape, "channel_sum", x)) is not None:
        return total * (1 / int(x.shape[1])) if is_mean else total
    if axes == [2, 3] and (total := _map(tape, "pixel_sum", x, mean=is_mean, per_sample=True)) is not None:
        total = total if total.dtype is x.dtype else total.to(x.dtype)
        return total[..., None, None] if keepdim else total
    return None


_rule("mean")(functools.partial(_reduce, True))
_rule("sum")(functools.partial(_reduce, False))
_rule("adaptive_avg_pool2d")(lambda tape, x, size: _reduce(True, tape, x, (2, 3), True) if _both(size, 1) else None)


@_rule("instance_norm")
def _instance_norm(
    tape: Tape, x: Any, *, running_mean: Any, running_var: Any, use_input_stats: bool, momentum: Any, **affine: Any
) -> Any:
    fits = _is_image(x) and running_mean is None and running_var is None and use_input_stats
    return steps.instance_norm(x, **affine) if fits and x.shape[2:] != (1, 1) else None


# Convolutions


def _pair(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if isinstance(setting, tuple | list) else (setting, setting)


def _both(setting: Any, value: float) -> bool:
    return _pair(setting) == (value, value)


@_rule("conv2d")
def _conv2d(
    tape: Tape,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not (_is_image(x) and _is_image(weight) and _both(dilation, 1) and weight.shape[1] * groups == x.shape[1]):
        return None
    is_centred = _pair(padding) == tuple((size - 1) // 2 for size in weight.shape[2:])
    if _both(stride, 1) and (is_centred or padding == "same"):
        return steps.convolve(x, weight, bias)
    return steps.shrink(x, weight, bias) if _both(stride, 2) and is_centred else None


@_rule("conv_transpose2d")
def _conv_transpose2d(
    tape: Tape,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if not (_is_image(x) and _is_image(weight) and weight.shape[0] == x.shape[1]):
        return None
    size = weight.shape[-1]
    fits = (
        _both(stride, 2) and _both(padding, (size - 1) // 2) and _both(output_padding, size % 2) and _both(dilation, 1)
    )
    return steps.grow(x, weight, bias, groups) if fits else None


@_rule("interpolate")
def _interpolate(tape: Tape, x: Any, *, scale_factor: Any, mode: str, **options: Any) -> Any:
    if mode != "bilinear" or any(options.values()) or not _is_image(x):
        return None
    return steps.upsample(x) if _both(scale_factor, 2) else steps.downsample(x) if _both(scale_factor, 0.5) else None
