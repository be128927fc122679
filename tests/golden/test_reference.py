import pytest
import torch

from tests import golden


@pytest.mark.parametrize("case", golden.CASES, ids=str)
def test_the_reference_matches_the_authors_code(case):
    model, data = case.reference(torch.float64), case.inputs(torch.float64)
    with torch.no_grad():
        case.check_output(model(data.y, data.phi, data.noise, data.truth))
        if case.phase == 2:
            case.check_prior(model.diffuse(model.inputs(data.y, data.phi)[2], data.noise))
    loss = model.loss(data.y, data.phi, data.truth, data.noise)
    loss.backward()
    case.check_gradients(loss, {name: parameter.grad for name, parameter in model.named_parameters()})


def test_the_reference_keeps_its_function_in_channels_last():
    case = golden.CASES[1]
    model, data = case.reference().to(memory_format=torch.channels_last), case.inputs()
    with torch.no_grad():
        case.check_output(model(data.y, data.phi, data.noise))
