"""The Triton kernels without a GPU: in the interpreter, which is too slow for every case, and compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cassi_fast as cf
from cassi_fast.ops.physics import guarded
from tests.physics.dense import Rig, assert_close, compare
from tests.physics.dense_optics import RealRig
from tests.physics.test_roll import check_roll
from tests.physics.test_shots import projected, with_flat_inputs

pytest.importorskip("triton")
interpreted = pytest.mark.parametrize("device", ["triton"], indirect=True)
RIGS = {
    "two tiles": Rig((0, 2, 4), scene=(1, 63)),
    "many bands": Rig(tuple(range(35)), scene=(1, 2), form="per band", batch=1),
    "upwards": Rig((2, 1, 0), "height", (1, 3), "sheared", batch=1),
    "irregular": Rig((3, 0, 1), scene=(1, 3), form="sheared for each sample"),
    "prism": Rig((0, 1.7, 0.2), scene=(2, 2), form="per sample"),
    "prism, upwards": Rig((0.6, 0), "height", (2, 3), batch=1),
}


@interpreted
@pytest.mark.parametrize("rig", RIGS.values(), ids=RIGS)
def test_values_and_gradients(rig, device):
    x, y, mask = rig.cube(), rig.image(), rig.mask()
    gap = cf.GAPStep(offsets=rig.offsets, axis=rig.axis)
    compare(lambda x, m: rig.camera(m)(x), rig.measure, [x, mask], device)
    compare(gap, rig.project, [x, y, mask, 0.1 + torch.rand(rig.batch)], device)
    assert_close(rig.camera(mask).gram().expand_as(y), rig.gram(mask))


@interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sheared_cube_in_half_precision_with_the_callers_gram(dtype, device):
    rig = Rig((0, 2), scene=(1, 3), batch=1)
    compare(
        lambda v, y, mask, gram: cf.GAPStep(2)(v, y, mask, gram=gram),
        lambda v, y, mask, gram: rig.project(v, y, mask, gram=gram),
        [rig.cube(sheared=True).to(dtype), rig.image(), rig.mask(), 1 + torch.rand(rig.detector)],
        device,
        torch.finfo(dtype).eps,
    )


@interpreted
@pytest.mark.parametrize("offsets", [(0, 3), (0, 2.9)], ids=str)
def test_dark_pixels(offsets, device):
    rig = Rig(offsets, scene=(1, 5), batch=1)
    v, y, mask = rig.cube(), rig.image(), torch.tensor([[1.0, 0, 0, 1, 1]])
    assert_close(cf.GAPStep(offsets=offsets)(v, y, mask), rig.project(v, y, mask))


@interpreted
@pytest.mark.parametrize(("shape", "step", "axis"), [((1, 3, 1, 67), 2, "width"), ((2, 34, 3, 2), -1, "height")])
def test_rolls(shape, step, axis, device):
    check_roll(torch.randn(shape), step, axis)


@interpreted
@pytest.mark.parametrize(
    "rig",
    [
        RealRig((0, 2), scene=(2, 3), optics={"blur": 0.2, "tilt": 10, "cut": 1}),
        RealRig((1.5, 0), "height", (2, 65), "per band", 1, optics={"response": (2, 3)}),
        RealRig(tuple(range(33)), scene=(1, 2), batch=1, optics={"cut": 15}),
    ],
    ids=["blur and tilt", "two tiles", "many bands"],
)
def test_optics(rig, device):
    x, y, mask = rig.cube(), rig.image(), rig.mask()
    compare(lambda x, m: rig.camera(m)(x), rig.measure, [x, mask], device)
    assert_close(rig.camera(mask).back_project(x, y, out=torch.empty_like(x)), x + rig.adjoint(y, mask))


@interpreted
def test_shots(device):
    forms = "shared", "per band for each sample", "sheared"
    compare(*with_flat_inputs([Rig((3, 0, 1), scene=(1, 3), form=form) for form in forms]), device)
    rig, mask = Rig((1, 0), "height", (1, 5), batch=1), torch.tensor([[1, 0, 0.3, 1, 1]])
    v, frames = rig.cube(), [rig.image(), rig.image()]
    for masks in ([mask, mask], [mask, 1 - mask]):
        assert_close(cf.GAPStep()(v, frames, list(map(rig.camera, masks))), projected([rig] * 2, v, frames, masks, 0.0))


def test_every_kernel_compiles_for_a_gpu():
    command = [sys.executable, "-m", "tests.physics.compile_ahead"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    shared_memory = json.loads(output.stdout)
    assert set(shared_memory) == {*guarded.PARAMETERS, "gram", "write_offsets"}
    assert max(shared_memory.values()) <= 99 * 1024
