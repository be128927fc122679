import copy
import math

import pytest
import torch

import cassi_fast as cf
from cassi_fast.training.muon import Muon
from cassi_fast.training.recipe import Recipe
from cassi_fast.training.step import Stepper, learning_rate

from .conftest import BANDS


def setting(recipe, count=2, device="cpu"):
    model = cf.TEPNet(stages=1, blocks=1, width=16, bands=BANDS).to(device)
    torch.nn.init.normal_(model.stages[0].mapping, std=0.1)
    mask, truth = torch.rand(count, 1, 16, 16), torch.rand(count, BANDS, 16, 16)
    camera = cf.CASSI(mask, bands=BANDS)
    return Stepper(model, camera, recipe), camera, (camera(truth), mask, truth)


def test_steps_match_a_plain_loop_of_clipping_adam_and_averaging(recipe):
    stepper, camera, sample = setting(recipe(clip=0.01, ema=0.3))
    model = copy.deepcopy(stepper.model)
    average, adam = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(1, 6):
        adam.zero_grad()
        loss = model.loss(sample[0], camera, sample[2])
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        adam.step()
        decay = min(0.3, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * new for name, new in model.state_dict().items()}
        torch.testing.assert_close(stepper(sample, 1e-2), loss)
    torch.testing.assert_close(stepper.model.state_dict(), model.state_dict())
    with stepper.averaged():
        torch.testing.assert_close(stepper.model.state_dict(), average)
    torch.testing.assert_close(stepper.model.state_dict(), model.state_dict())


def test_accumulated_batches_give_the_gradient_of_one_large_batch(recipe):
    gradients = []
    for accumulate in (1, 2):
        torch.manual_seed(0)
        stepper, _, sample = setting(recipe(accumulate=accumulate, clip=1e3), count=4)
        stepper(sample, 1e-3)
        gradients.append([weight.grad for weight in stepper.model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_a_non_finite_loss_changes_neither_weights_nor_optimiser(recipe, optimiser, poison):
    stepper, _, sample = setting(recipe(optimiser=optimiser, weight_decay=0.1))
    stepper(sample, 1e-2)
    before = copy.deepcopy(stepper.state_dict())
    truth = sample[2].clone()
    truth[0, 0, 0, 0] = poison
    assert stepper((*sample[:2], truth), 1e-2).isnan()
    for part in ("weights", "optimisers"):
        torch.testing.assert_close(stepper.state_dict()[part], before[part], rtol=0, atol=0)
    assert stepper(sample, 1e-2).isfinite()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_gives_nearly_the_float32_gradient(recipe, precision):
    gradients = []
    for name in ("float32", precision):
        torch.manual_seed(0)
        stepper, _, sample = setting(recipe(precision=name, clip=1e3))
        with cf.backend("torch"):
            assert stepper(sample, 1e-3).isfinite()
        gradients.append(torch.cat([weight.grad.flatten() for weight in stepper.model.parameters()]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


def test_an_overflowing_loss_scale_is_lowered_until_steps_are_taken(recipe):
    stepper, _, sample = setting(recipe(precision="float16"))
    stepper.load_state_dict(stepper.state_dict() | {"loss_scale": torch.tensor(2.0**28)})
    with cf.backend("torch"):
        taken = [bool(stepper(sample, 1e-3).isfinite()) for _ in range(14)]
    assert not taken[0] and taken[-1]


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_replayed_steps_are_the_eager_ones(recipe, optimiser, request):
    def states():
        torch.manual_seed(0)
        stepper, _, sample = setting(recipe(optimiser=optimiser, accumulate=2))
        for step in range(7):
            stepper([tensor.roll(step, -2) for tensor in sample], 1e-3 * step)
        return stepper.state_dict()

    eager, graphs = states(), request.getfixturevalue("recorded_graphs")
    torch.testing.assert_close(states(), eager, rtol=0, atol=0)
    assert [graph.replays for graph in graphs] == [4]


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_a_state_fits_a_model_that_lists_its_weights_in_another_order(recipe, optimiser):
    stepper, camera, sample = setting(recipe(optimiser=optimiser))
    stepper(sample, 1e-2)
    model = copy.deepcopy(stepper.model)
    for part in model.modules():
        part._parameters, part._modules = (dict(reversed(named.items())) for named in (part._parameters, part._modules))
    other = Stepper(model, camera, recipe(optimiser=optimiser))
    other.load_state_dict(copy.deepcopy(stepper.state_dict()))
    for each in (stepper, other):
        each(sample, 1e-2)
    torch.testing.assert_close(other.state_dict(), stepper.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_replayed_steps_on_a_gpu_follow_those_on_the_cpu(recipe, optimiser):
    losses = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        stepper, _, sample = setting(recipe(optimiser=optimiser), device=device)
        losses.append(torch.stack([stepper(sample, 1e-3 * step).cpu() for step in range(8)]))
    torch.testing.assert_close(*losses, rtol=5e-3, atol=0)


def test_muon_matches_pytorchs_on_flattened_kernels():
    ours = [torch.randn(shape) for shape in [(16, 24, 1, 1), (16, 24, 1, 1), (200, 16, 3, 3)]]
    start = [weight.flatten(1).clone() for weight in ours]
    theirs = copy.deepcopy(start)
    optimisers = (
        Muon(ours, torch.tensor(0.01), 0.1),
        torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for weight, twin in zip(ours, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    for weight, twin, first in zip(ours, theirs, start, strict=True):
        assert (weight.flatten(1) - twin).norm() < 0.03 * (twin - first).norm()  # PyTorch iterates in bfloat16


def test_the_default_rate_warms_up_for_an_epoch_and_decays_as_a_cosine():
    recipe = Recipe(data="cubes")
    rates = [learning_rate(recipe, step, 100, 2100) for step in (0, 49, 99, 1100, 2099)]
    assert rates == pytest.approx([4e-6, 2e-4, 4e-4, 2e-4, 0], abs=1e-9)
    held = Recipe(data="cubes", hold=0.5)
    assert [learning_rate(held, step, 100, 2000) for step in (1000, 1500)] == pytest.approx([4e-4, 2e-4])
