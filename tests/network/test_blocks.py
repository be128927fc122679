"""The benchmarks' fused blocks against the ordinary modules in float64."""

import pytest
import torch

from benchmarks.blocks import BLOCKS, pair


@pytest.mark.parametrize("name", BLOCKS)
def test_a_fused_block_is_the_ordinary_one(name):
    size = (12, 16, 24) if name == "DAUHST" else (12, 7, 19)
    ours, ordinary = pair(name, *size, **({} if name == "NAFNet" else {"heads": 4}))
    for parameter in ordinary.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(ordinary.state_dict())
    x, probe = torch.randn(2, 2, *size)

    def outcome(block, x):
        result = block(x.requires_grad_())
        return result, *torch.autograd.grad(result, [x, *block.parameters()], probe.to(x))

    with torch.profiler.profile() as profile:
        actual = outcome(ours, x.clone())
    assert not any("convolution" in event.name for event in profile.events())
    for index, expected in enumerate(outcome(ordinary.double(), x.double())):
        assert (actual[index] - expected).norm() <= 2e-5 * expected.norm(), f"result or gradient {index}"
