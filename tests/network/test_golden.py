import pytest
import torch

import cassi_fast as cf
from cassi_fast.models.ldm_dun.published import from_published, published_names
from tests.golden import CASES


def check_golden(case, dtype=torch.float32, device="cpu"):
    model = from_published(case.checkpoint(), case.stages).to(device, dtype)
    inputs = case.inputs(dtype)
    y, truth, noise = (tensor.to(device) for tensor in (inputs.y, inputs.truth, inputs.noise))
    camera = cf.CASSI(inputs.mask, bands=28, sheared=inputs.sheared).to(device)
    if case.phase == 2:
        hook = model.diffusion.register_forward_hook(lambda module, arguments, prior: case.check_prior(prior))
    with torch.no_grad():
        case.check_output(model(y, camera, noise=noise, truth=truth if case.phase == 1 else None))
    if case.phase == 2:
        hook.remove()

    loss = model.loss(y, camera, truth, noise=noise)
    loss.backward()
    names = published_names(model)
    case.check_gradients(loss, {names[name]: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_plain_definitions(case, dtype):
    with cf.backend("torch"):
        check_golden(case, dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_native_kernels(case, instruction_set):
    with cf.backend("native"):
        check_golden(case)
