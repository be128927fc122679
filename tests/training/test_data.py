import tracemalloc

import numpy as np
import pytest
import scipy.io
import torch

import cassi_fast as cf
from cassi_fast.models.config import ModelConfig
from cassi_fast.training import synthetic
from cassi_fast.training.data import Data
from cassi_fast.training.samples import shot_noise
from tests.tools import file_size_limit

from .conftest import BANDS

CONFIG = ModelConfig.create(bands=BANDS)


def coordinates(path, height=24, width=28):
    """Saves a cube whose first two bands hold each pixel's row and column, in 32nds."""
    cube = np.zeros((height, width, BANDS))
    cube[..., 0], cube[..., 1] = np.mgrid[:height, :width] / 32
    np.save(path, cube)
    return path


def test_crops_come_in_all_eight_orientations(recipe, tmp_path):
    samples = Data(recipe(data=coordinates(tmp_path / "c.npy"), mosaics=0, crop=(8, 12)), CONFIG, tmp_path).samples
    orientations = set()
    for index in range(60):
        truth = samples[index].truth[:2] * 32
        (down,), (right,) = (truth.diff(dim=axis).flatten(1).T.unique(dim=0).tolist() for axis in (1, 2))
        assert truth.shape == (2, 8, 12)
        orientations.add((*down, *right))
    assert len(orientations) == 8


def test_a_mosaic_has_seams_only_through_its_middle(recipe, tmp_path):
    samples = Data(recipe(data=coordinates(tmp_path / "c.npy"), mosaics=1), CONFIG, tmp_path).samples
    truths = torch.stack([samples[index].truth for index in range(5)]) * 32
    for axis, others in ((2, (0, 2)), (3, (0, 1))):
        assert (truths.diff(dim=axis).abs().sum(1).amax(others) > 1).nonzero().tolist() == [[7]]


def test_a_sample_depends_on_seed_and_index_alone(recipe, tmp_path):
    settings = {"synthetic": 0.3, "recoloured": 0.3, "noisy": 0.5, "random_masks": 0.5, "exposure": (0.5, 2)}
    first, again, other = (Data(recipe(seed=seed, **settings), CONFIG, tmp_path).samples for seed in (1, 1, 2))
    backwards = [again[index] for index in reversed(range(20))]
    for index, twin in enumerate(reversed(backwards)):
        torch.testing.assert_close(first[index], twin, rtol=0, atol=0)
        assert not torch.equal(twin.y, other[index].y)
        assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in twin)


@pytest.mark.parametrize("axis", ["width", "height"])
@pytest.mark.parametrize(("form", "crop"), [("flat", 16), ("per band", 16), ("sheared", 16), ("sheared", (20, 22))])
def test_the_measurement_is_the_band_sum_through_a_crop_of_the_mask(recipe, tmp_path, form, crop, axis):
    grown = (26, 22) if axis == "height" else (20, 28)
    stored = np.random.default_rng(0).random({"flat": (20, 22), "per band": (20, 22, 4), "sheared": (*grown, 4)}[form])
    np.save(tmp_path / "mask.npy", stored)
    chosen = recipe(masks=tmp_path / "mask.npy", sheared=form == "sheared", crop=crop)
    samples = Data(chosen, ModelConfig.create(bands=BANDS, axis=axis), tmp_path).samples
    y, mask, truth = samples[0]
    assert np.isin(mask, stored.astype(np.float32)).all()
    expected = torch.zeros_like(y)
    along = int(axis == "width")
    for band, plane in enumerate(mask.expand(BANDS, -1, -1)):
        window = along, 2 * band, truth.shape[along + 1]
        expected.narrow(*window).add_(truth[band] * (plane if crop == 16 else plane.narrow(*window)))
    torch.testing.assert_close(y, expected)
    assert samples.camera.sheared == (crop != 16)


def test_shot_noise_has_the_published_mean_and_variance():
    noisy = shot_noise(torch.full((300, 300), 5.0), 11, np.random.default_rng(0)) * 0.9 / 5
    assert noisy.mean() == pytest.approx(0.9, rel=5e-4)
    assert noisy.var() == pytest.approx(2048 * 0.9 / 0.4 * 0.4 * 0.6 / 2048**2, rel=0.02)


def test_the_fields_training_set_is_scaled_and_stays_on_disk(recipe, tmp_path):
    (tmp_path / "cave_1024_28").mkdir()
    for index in range(12):
        counts = np.full((128, 128, 28), 65535 / 4, np.float32)
        scipy.io.savemat(tmp_path / "cave_1024_28" / f"scene{index}.mat", {"img_expand": counts})
    tracemalloc.start()
    samples = Data(recipe(data=tmp_path / "cave_1024_28"), ModelConfig.create(), tmp_path).samples
    truths = torch.stack([samples[index].truth for index in range(5)])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (truths == 0.25).all()
    assert kept < counts.nbytes


def test_cubes_are_resampled_to_the_models_wavelengths(recipe, tmp_path):
    wavelengths = np.arange(400, 701, 10)
    np.savez(tmp_path / "ramp.npz", img=np.tile(wavelengths / 1000, (40, 40, 1)), wavelengths=wavelengths)
    truth = Data(recipe(data=tmp_path / "ramp.npz"), ModelConfig.create(), tmp_path).samples[0].truth
    assert truth[:, 0, 0].tolist() == pytest.approx(np.divide(cf.io.BENCHMARK_WAVELENGTHS, 1000), abs=3e-4)


def test_a_changed_file_is_converted_again(recipe, tmp_path):
    for value in (0.25, 0.5):
        np.save(tmp_path / "cube.npy", np.full((20 + int(4 * value), 20, BANDS), value))
        assert (Data(recipe(data=tmp_path / "cube.npy"), CONFIG, tmp_path).samples[0].truth == value).all()


@pytest.mark.parametrize(
    ("cube", "message"),
    [
        (np.ones((20, 20, 5)), "expected 4 bands"),
        (np.ones((12, 20, 4)), "at least the crop's 16 × 16"),
        (np.full((20, 20, 4), 4095.0), "--peak"),
        (np.full((20, 20, 4), np.nan), "finite"),
    ],
)
def test_an_unfit_cube_is_refused_by_name(recipe, tmp_path, cube, message):
    np.save(tmp_path / "odd.npy", cube)
    with pytest.raises(ValueError, match=f"odd.npy.*{message}"):
        Data(recipe(data=tmp_path / "odd.npy"), CONFIG, tmp_path)


def test_validating_on_training_cubes_is_refused(recipe, files, tmp_path):
    with pytest.raises(ValueError, match="not trained on"):
        Data(recipe(validation=files / "train" / "a.npy"), CONFIG, tmp_path)


def test_made_up_scenes_need_no_files_and_have_smooth_spectra(recipe, tmp_path):
    samples = Data(recipe(data=[], masks=[], synthetic=1, crop=48), ModelConfig.create(), tmp_path).samples
    truths = torch.stack([samples[index].truth for index in range(12)])
    assert truths.min() >= 0 and 0.05 < truths.mean() < 0.6
    assert truths.diff(n=2, dim=1).abs().mean() < 0.05 * truths.mean() < truths.std((2, 3)).mean()


def test_recolouring_keeps_the_edges():
    cube = np.full((8, 16, 16), 0.1, np.float32)
    cube[:, :, 5:] = np.linspace(0.2, 0.9, 8)[:, None, None]
    spectra, random = synthetic.Spectra(28), np.random.default_rng(0)
    for _ in range(10):
        result = synthetic.recolour(cube, spectra, random)
        assert result.shape == (28, 16, 16)
        assert np.flatnonzero(np.abs(np.diff(result)).max((0, 1)) > 1e-4).tolist() == [4]


def test_random_masks_are_binary_or_grey_and_about_half_open():
    masks = np.stack([synthetic.aperture((40, 50), np.random.default_rng(seed)) for seed in range(60)])
    assert masks.min() == 0 and masks.max() == 1
    assert np.abs(masks.mean((1, 2)) - 0.5).max() < 0.25
    assert 3 < sum(len(np.unique(mask)) == 2 for mask in masks) < 30


def test_one_peak_serves_sets_in_different_units(recipe, tmp_path):
    half = np.full((40, 40, BANDS), 0.5)
    np.save(tmp_path / "counts.npy", half * 65535)
    np.save(tmp_path / "fractions.npy", half)
    np.save(tmp_path / "bytes.npy", np.full(half.shape, 128, np.uint8))
    for peak, names in (65535, ["counts.npy", "fractions.npy", "bytes.npy"]), (None, ["cave.mat", "kaist.mat"]):
        glinting = half.copy()
        glinting[0, 0] = 5
        scipy.io.savemat(tmp_path / "cave.mat", {"data_slice": half * 65535})
        scipy.io.savemat(tmp_path / "kaist.mat", {"HSI": glinting})
        scenes = Data(recipe(data=[tmp_path / name for name in names], peak=peak), CONFIG, tmp_path).samples.scenes
        assert [np.median(scene.array()) for scene in scenes] == pytest.approx([0.5] * len(names), abs=0.01)


@pytest.mark.parametrize(("value", "peak"), [(0.9, 100), (200, 65535), (0.9, 1e-45)])
def test_a_peak_that_leaves_a_cube_black_or_blinding_is_refused(recipe, tmp_path, value, peak):
    np.save(tmp_path / "odd.npy", np.full((20, 20, BANDS), float(value)))
    with pytest.raises(ValueError, match=r"odd\.npy.*correct --peak"):
        Data(recipe(data=tmp_path / "odd.npy", peak=peak), CONFIG, tmp_path)


@pytest.mark.parametrize(
    ("shape", "more"),
    [((40, 44, 32), {}), ((32, 40, 44), {}), ((24, 28, 32), {}), ((40, 44, 32), {"wavelengths": range(470, 790, 10)})],
)
def test_cubes_with_other_bands_name_the_flag_that_takes_them(recipe, tmp_path, shape, more):
    np.savez(tmp_path / "cube.npz", img=np.ones(shape), **more)
    chosen = recipe(data=tmp_path / "cube.npz")
    with pytest.raises(ValueError, match="with --bands"):
        Data(chosen, ModelConfig.create(), tmp_path)
    assert len(Data(chosen, ModelConfig.create(bands=32), tmp_path).samples[0].truth) == 32


def test_a_variable_can_be_named_for_a_whole_folder(recipe, tmp_path):
    (tmp_path / "set").mkdir()
    for name in "ab":
        np.savez(tmp_path / "set" / name, img=np.zeros((20, 20, BANDS)), rad=np.ones((20, 20, BANDS)))
    scenes = Data(recipe(data=f"{tmp_path}/set:rad"), CONFIG, tmp_path).samples.scenes
    assert [scene.array().min() for scene in scenes] == [1, 1]


def test_a_full_disk_while_converting_is_named(recipe, tmp_path):
    chosen = recipe()
    with file_size_limit(1000), pytest.raises(OSError, match=r"could not write.*room for a copy of every cube"):
        Data(chosen, CONFIG, tmp_path)
    assert Data(chosen, CONFIG, tmp_path).samples[0].truth.any()


def test_shot_bits_are_refused_where_the_counts_would_overflow(recipe):
    assert shot_noise(torch.ones(4, 4), recipe(shot_bits=60).shot_bits[0], np.random.default_rng(0)).allclose(
        torch.ones(4, 4)
    )
    with pytest.raises(ValueError, match=r"shot_bits.*60, got 100"):
        recipe(shot_bits=100)
