import pytest
import torch

import cassi_fast as cf

FRAMES = 20_000


def test_shot_and_read_noise_have_the_right_mean_and_variance():
    level = torch.tensor([[0.0, 0.25, 1.0]])
    noisy = cf.add_noise((8 * level).expand(FRAMES, 1, 3), photons=200, read_noise=0.02) / 8
    torch.testing.assert_close(noisy.mean(0), level, rtol=0, atol=2e-3)
    torch.testing.assert_close(noisy.var(0), level / 200 + 0.02**2, rtol=0.04, atol=0)


def test_quantisation_rounds_and_clips():
    y = torch.tensor([[-1.0, 0.9, 1.1, 4.8, 9.0]])
    assert cf.add_noise(y, bits=2, full_scale=6.0).tolist() == [[0, 0, 2, 4, 6]]


def test_each_frame_has_its_own_full_scale():
    y, scales = torch.rand(8, 9), torch.tensor([1.0, 4096.0, 0.0])[:, None, None]
    torch.testing.assert_close(cf.add_noise(y * scales, bits=3), cf.add_noise(y, bits=3) * scales)


def test_a_generator_repeats_the_noise_and_gradients_pass():
    y = torch.rand(4, 5, requires_grad=True)
    options = {"photons": 50, "read_noise": 0.1, "bits": 8}
    first, second = (cf.add_noise(y, **options, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), y)[0], torch.ones_like(y))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("transmittance", [0.2, 0.5, 1.0])
def test_random_masks(binary, transmittance):
    mask = cf.random_mask((200, 200), transmittance=transmittance, binary=binary)
    assert 0 <= mask.min() <= mask.max() <= 1
    assert abs(mask.mean() - transmittance) < 0.01
    assert torch.equal(mask, mask.round()) == (binary or transmittance == 1)


@pytest.mark.parametrize("options", [{"photons": 0}, {"read_noise": -1}, {"bits": 0}, {"full_scale": -1}], ids=str)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cf.add_noise(torch.rand(4, 5), **options)
