import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cassi_fast as cf
from benchmarks.reference import Reference
from tests.networks import Awkward


def test_convolutions_count_as_by_hand_and_the_model_is_left_alone():
    model = Awkward(bands=4, width=16)
    counted = cf.complexity(model, cf.CASSI(torch.rand(3, 1, 10, 12), bands=4))
    first, inner, last = 4 * 16 * 9, 16 * 16 * 9, 16 * 4
    assert counted.multiply_adds == counted.flops / 2 == 120 * (first + 2 * inner + last)
    assert counted.used_parameters == first + inner + last + 3 * 16 + 4 + 2 * 16
    assert counted.parameters == counted.used_parameters + 2 * (inner + 16)
    assert counted.parts["tied"].multiply_adds == 120 * inner and "never" not in counted.parts
    assert model.training and not model.norm.num_batches_tracked and not model.mix._forward_hooks


def test_attention_counts():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, y, camera):
            x = camera.adjoint(y)
            tokens = x.flatten(2).mT
            return self.attention(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(x.shape)

    counted = cf.complexity(Attending(), cf.CASSI(torch.rand(5, 6), bands=4))
    assert counted.multiply_adds == 4 * 30 * 4 * 4 + 2 * 30 * 30 * 4


def test_ldm_dun_has_the_weights_and_nearly_the_work_of_its_layer_by_layer_reference():
    camera, reference = cf.CASSI(torch.rand(32, 32)), Reference()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        reference(torch.rand(1, 32, 86), camera.sheared_mask(), torch.rand(1, 16, 256))
    counted = cf.complexity(cf.LDMDUN(), camera)
    assert 0.85 < counted.flops / counter.get_total_flops() <= 1  # ours finds the same function with less work
    sizes = {name: weight.numel() for name, weight in reference.named_parameters()}
    assert counted.parameters == sum(sizes.values())
    assert counted.used_parameters == sum(size for name, size in sizes.items() if not name.startswith("gt_le"))
