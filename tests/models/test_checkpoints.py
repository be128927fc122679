import json
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import cassi_fast as cf
from tests import golden

MODELS = {
    "ldm-dun": lambda: cf.LDMDUN(1, bands=4, width=8, step=-1, axis="height", scaling="peak"),
    "warm start": lambda: cf.LDMDUN(2, bands=4, width=8, projection="hqs", prior="none", warm_start=3),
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
        (lambda header, _: header.update(format_version=2), "format version 1, got 2"),
        (lambda header, _: header.update(network="other"), "known model"),
        (lambda header, _: header["config"].update(width=64), "fit its configuration"),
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
