import onnxruntime
import pytest
import torch

import cassi_fast as cf
from tests.tools import relative_error

CASES = {
    "gap step": lambda: (cf.GAPStep(), {}),
    "fractional gap step": lambda: (cf.GAPStep(), {"step": 0.5, "axis": "height"}),
    "lrdun": lambda: (cf.LRDUN(1, bands=3, rank=2, width=2), {}),
    "warm-started tep-net": lambda: (cf.WarmStarted(cf.TEPNet(1, bands=3, width=16, blocks=1), iterations=12), {}),
    "ldm-dun": lambda: (cf.LDMDUN(1, bands=3, width=8), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_an_export_matches_in_onnx_runtime_on_other_frames_and_masks(name, tmp_path):
    model, geometry = CASES[name]()
    for weight in model.parameters():
        weight.detach().add_(0.02 * torch.randn_like(weight))

    def arguments():
        camera, truth = cf.CASSI(torch.rand(6, 21), bands=3, **geometry), torch.rand(2, 3, 6, 21)
        return *([torch.rand_like(truth)] if isinstance(model, cf.GAPStep) else []), camera(truth), camera

    torch.onnx.export(model.eval(), arguments(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    *tensors, camera = arguments()
    inputs = zip(session.get_inputs(), (*tensors, camera.mask), strict=True)
    (result,) = session.run(None, {place.name: tensor.numpy() for place, tensor in inputs})
    assert relative_error(result, model(*tensors, camera)) < 1e-4
