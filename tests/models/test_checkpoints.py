import json
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import cassi_fast as cf
from cassi_fast.models.description import VERSION_1_WARM_START
from cassi_fast.models.warm_start import WarmStart
from tests import golden
from tests.networks import Awkward, Brighter, Plain
from tests.tools import relative_error


def small(kind=cf.LDMDUN, **settings):
    return kind(2, **{"bands": 4, "width": 8, "projection": "hqs", "prior": "none"} | settings)


MODELS = {
    "ldm-dun": lambda: cf.LDMDUN(1, bands=4, width=8, shared=1, step=-1, axis="height", scaling="peak"),
    "warm start": lambda: cf.WarmStarted(small(), iterations=3, momentum=0.5, cycles=(0.2, 0.2)),
    "lrdun": lambda: cf.LRDUN(1, bands=4, rank=2, width=4, scaling="peak", spectral_step="sum"),
    "tep-net": lambda: cf.TEPNet(2, offsets=[0, 1.5, 2.25, 4], wavelengths=[450, 500, 550, 600], shuffle_groups=4),
}


def edit(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cassi_fast"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    safetensors.torch.save_file(tensors, path, {"cassi_fast": json.dumps(header)})


@pytest.fixture
def saved(tmp_path):
    cf.save(MODELS["tep-net"](), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_comes_back_with_its_function(name, tmp_path):
    model = MODELS[name]()
    for weight in model.parameters():
        weight.detach().add_(0.01 * torch.randn_like(weight))
    cf.save(model, tmp_path / "model.safetensors")
    random_state = torch.get_rng_state()
    loaded = cf.load(str(tmp_path / "model.safetensors"))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(loaded), loaded.config, loaded.training) == (type(model), model.config, False)
    camera = cf.CASSI(torch.rand(10, 12), offsets=model.config.offsets, axis=model.config.axis)
    y = camera(torch.rand(4, 10, 12))
    assert torch.equal(loaded(y, camera), model(y, camera))


def test_a_published_file_gives_the_golden_output(tmp_path):
    case = golden.CASES[3]
    torch.save(case.checkpoint(), tmp_path / "model_epoch_300.pth")
    with pytest.raises(ValueError, match=r"model_epoch_300\.pth.*stages="):
        cf.load(tmp_path / "model_epoch_300.pth")
    data, model = case.inputs(), cf.load(tmp_path / "model_epoch_300.pth", stages=case.stages)
    case.check_output(model(data.y, cf.CASSI(data.mask), noise=data.noise))
    heir = cf.load(tmp_path / "model_epoch_300.pth", case.stages, into=Brighter)
    assert (type(heir), heir.config) == (Brighter, model.config)
    torch.testing.assert_close(heir.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_runs_no_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"model": Toucher()}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="tensors and plain values"):
        cf.load(tmp_path / "model.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(format_version=3), "format version 2 or older, got 3"),
        (lambda header, _: header.update(network="other"), "known model"),
        (lambda header, _: header["config"].update(width=64), "fit its configuration"),
        (lambda header, _: header["config"].update(depth=1), "got depth"),
        (lambda header, _: header.pop("config"), "damaged"),
        (lambda _, tensors: tensors.popitem(), "fit its configuration"),
        (lambda _, tensors: tensors["stages.0.mapping"].fill_(torch.nan), "finite weights"),
    ],
)
def test_an_altered_file_is_refused(saved, change, message):
    edit(saved, change)
    with pytest.raises(ValueError, match=message):
        cf.load(saved)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
def test_a_file_cut_short_is_refused_by_name(saved, suffix, kept):
    path = saved.with_suffix(suffix)
    if suffix == ".pth":
        torch.save({"model": cf.load(saved).state_dict()}, path)
    contents = path.read_bytes()
    path.write_bytes(contents[: int(kept * len(contents))])
    with pytest.raises(ValueError, match=f"model{suffix}: expected"):
        cf.load(path)


def test_other_mistakes_are_named(saved):
    with pytest.raises(ValueError, match="has 2 stages, got stages=3"):
        cf.load(saved, stages=3)
    with pytest.raises(FileNotFoundError, match="a folder"):
        cf.load(saved.parent)
    with pytest.raises(ValueError, match=r"ending in \.safetensors"):
        cf.save(cf.load(saved), saved.with_suffix(".pth"))
    with pytest.raises(TypeError, match="got Linear"):
        cf.save(torch.nn.Linear(1, 1), saved)
    safetensors.torch.save_file({"weight": torch.ones(1)}, saved)
    with pytest.raises(ValueError, match="without a configuration"):
        cf.load(saved)


def same_function(one, other):
    camera = cf.CASSI(torch.rand(8, 8), bands=4)
    y = camera(torch.rand(2, 4, 8, 8))
    return torch.equal(one.eval()(y, camera), other(y, camera))


def test_a_warm_start_saves_every_setting_of_its_solver(tmp_path):
    cf.save(MODELS["warm start"](), tmp_path / "model.safetensors")
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        saved = json.loads(file.metadata()["cassi_fast"])["warm_start"]
    assert saved.keys() == {field.name for field in fields(WarmStart)} == {"iterations", *VERSION_1_WARM_START}
    assert saved["momentum"] == 0.5
    with pytest.raises(ValueError, match="with the warm start"):
        cf.load(tmp_path / "model.safetensors", into=small())


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["bare", "wrapped"])
def test_any_module_comes_back_into_another(tmp_path, wrap):
    model, camera = Awkward(), cf.CASSI(torch.rand(8, 8), bands=4)
    model(torch.rand(2, 8, 14), camera)  # moves the batch statistics
    cf.save(wrap(model), tmp_path / "model.safetensors")
    fresh = Awkward()
    assert cf.load(tmp_path / "model.safetensors", into=fresh) is fresh
    assert same_function(model, fresh) and fresh.tied.weight is fresh.mix.weight
    assert same_function(model, cf.load(tmp_path / "model.safetensors", into=Awkward))
    with pytest.raises(ValueError, match=r"tests\.networks:Awkward; name that class"):
        cf.load(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="fit its configuration"):
        cf.load(tmp_path / "model.safetensors", into=Awkward(width=8))
    with pytest.raises(ValueError, match=r"like the saved tests\.networks:Awkward"):
        cf.load(tmp_path / "model.safetensors", into=Plain(4))


@pytest.mark.parametrize("name", ["bare.pth", "bare.safetensors"])
def test_a_bare_state_dict_needs_its_class(tmp_path, name):
    model = Plain(4)
    (torch.save if name.endswith("pth") else safetensors.torch.save_file)(model.state_dict(), tmp_path / name)
    assert same_function(model, cf.load(tmp_path / name, into=Plain, bands=4))
    with pytest.raises(ValueError, match="without a configuration"):
        cf.load(tmp_path / name)


def changed(change):
    model = small(projection="gap")
    change(model)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(Brighter, projection="gap", gain=3),
        lambda: cf.WarmStarted(small(Brighter, projection="gap"), iterations=2),
        lambda: changed(lambda model: setattr(model.projections[0], "step", torch.nn.Identity())),
        lambda: changed(lambda model: setattr(model.projections[1], "forward", lambda v, y, camera: v)),
        lambda: changed(lambda model: model.projections.insert(0, model.projections[0])),
    ],
    ids=["subclass", "wrapped subclass", "replaced part", "replaced method", "added part"],
)
def test_a_changed_network_never_loads_as_the_plain_one(tmp_path, make):
    cf.save(make(), tmp_path / "model.safetensors")
    for into in (None, small(projection="gap"), cf.LDMDUN):
        with pytest.raises(ValueError, match=r"expected a known model|like the saved|got gain"):
            cf.load(tmp_path / "model.safetensors", into=into)
    assert not cf.load(tmp_path / "model.safetensors", into=make()).training


def test_a_changed_setting_of_a_part_is_noticed(tmp_path):
    model = cf.LDMDUN(1, bands=4, width=8, phase=1)
    next(part for part in model.modules() if isinstance(part, torch.nn.LayerNorm)).eps = 0.1
    cf.save(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="expected a known model"):
        cf.load(tmp_path / "model.safetensors")


def test_a_subclass_keeps_its_own_keywords_and_takes_the_plain_weights(tmp_path):
    model = Brighter(gain=3, stages=1, bands=4, width=8, phase=1).start_phase_two()
    assert (type(model), model.gain, model.config.phase) == (Brighter, 3, 2)
    cf.save(model, tmp_path / "model.safetensors")
    assert same_function(model, cf.load(tmp_path / "model.safetensors", into=Brighter))
    cf.save(plain := small(), tmp_path / "plain.safetensors")
    assert same_function(plain, cf.load(tmp_path / "plain.safetensors", into=Brighter, gain=1))
    with pytest.raises(ValueError, match="the saved scaling = mean, got peak"):
        cf.load(tmp_path / "plain.safetensors", into=small(Brighter, scaling="peak"))


def test_loading_imports_nothing_that_the_file_names(saved, monkeypatch):
    (saved.parent / "named_in_a_file.py").write_text("from tests.networks import Plain")
    monkeypatch.syspath_prepend(saved.parent)
    edit(saved, lambda header, _: header.update(network="named_in_a_file:Plain"))
    with pytest.raises(ValueError, match="named_in_a_file:Plain"):
        cf.load(saved)
    assert "named_in_a_file" not in sys.modules


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"stages": 10**6}, "stages to be at most 10000"),
        ({"bands": 10**9, "offsets": None}, "bands to be at most 10000"),
        ({"stages": 10**4, "blocks": 10**4}, "far larger"),
        ({"width": 9984}, "far larger"),
    ],
)
def test_a_small_file_that_claims_a_huge_model_is_refused_before_it_is_built(tmp_path, claim, message):
    path = tmp_path / "model.safetensors"
    cf.save(cf.TEPNet(stages=1, blocks=1, width=16, bands=4), path)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["cassi_fast"])
    header["config"] |= claim
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(weights, path, {"cassi_fast": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        cf.load(path)


def test_a_warm_started_file_of_version_1_still_gives_the_output_that_it_was_saved_with():
    with np.load(Path(__file__).with_name("starter_output.npz")) as stored:
        y, mask, expected = (torch.from_numpy(stored[name]) for name in ("y", "mask", "output"))
    model = cf.load(Path(__file__).with_name("starter.safetensors"))
    assert relative_error(model(y, cf.CASSI(mask)), expected) < 1e-3
