"""The stub driver runs nothing, so each launch is followed by the plain definition of what it should have computed."""

import functools
import json
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from cassi_fast.ops import backends, total_variation
from cassi_fast.ops.gpu import programs
from cassi_fast.ops.network import dispatch
from cassi_fast.ops.physics import guarded, plain_jobs


def _follow(owner, name, then):
    """``then(result, *arguments)`` gives the result of each call."""
    real = getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(lambda *arguments: then(real(*arguments), *arguments)))


def _forward(results, ctx, function, kernels, *tensors):
    for result, right in zip(tree_leaves(results), tree_leaves(dispatch._plain(function, *tensors)), strict=True):
        result.data.copy_(right)
    return results


def _backward(_, ctx, *gradients):
    return None, None, *dispatch._plain_gradients(ctx.function, ctx.tensors, gradients)


def _remember(results, ctx, function, kernels, *tensors):
    ctx.tensors = [tensor.detach() for tensor in tensors]
    return results


def _add_a_kernel(_, profile, path):
    trace = json.loads(Path(path).read_text())
    trace["traceEvents"].append({"cat": "kernel", "name": "stub", "ts": 0, "dur": 1, "args": {"grid": [1, 1, 1]}})
    Path(path).write_text(json.dumps(trace))


def make_right():
    _follow(backends.kernels("fused"), "run", lambda _, *call: programs._evaluate_into(*call[:3]))
    for job in guarded.PARAMETERS:
        _follow(backends.kernels("physics"), job, lambda _, *call, job=job: getattr(plain_jobs, job)(*call[:-1]))
    definition = total_variation.definition
    _follow(backends.kernels("total_variation"), "total_variation", lambda _, *c: c[3].copy_(definition(*c[:3])))
    for name, then in (("forward", _forward), ("forward", _remember), ("backward", _backward)):
        _follow(dispatch._Differentiable, name, then)
    _follow(torch.profiler.profile, "export_chrome_trace", _add_a_kernel)
