import pytest
import torch

from tests.physics.dense import RIGS, assert_close
from tests.physics.dense_optics import REAL_RIGS

deepinv = pytest.importorskip("deepinv")


@pytest.fixture(params=["shared", "prism"])
def case(request):
    from cassi_fast.physics.deepinv import CASSIPhysics

    rig = RIGS[request.param]
    mask = rig.mask()
    return rig, mask, CASSIPhysics(rig.camera(mask))


def test_closed_forms_match_the_dense_matrix(case):
    rig, mask, physics = case
    z, y, gamma = rig.cube(), rig.image(), torch.tensor([0.5, 3.0])
    assert_close(physics(z), rig.measure(z, mask)[:, None])
    assert_close(physics.A_adjoint(y[:, None]), rig.adjoint(y, mask))
    assert_close(physics.A_dagger(y[:, None]), rig.project(0 * z, y, mask))
    assert_close(physics.prox_l2(z, y[:, None], gamma), rig.project(z, y, mask, 1 / gamma))


def test_prox_matches_the_librarys_conjugate_gradients(case):
    rig, _, physics = case
    z, y = rig.cube(), rig.image()[:, None]
    iterative = deepinv.physics.LinearPhysics(physics.A, physics.A_adjoint, max_iter=200, tol=1e-7)
    assert_close(physics.prox_l2(z, y, 2.0), iterative.prox_l2(z, y, 2.0), 1e-4)


def test_the_librarys_admm_finds_the_tikhonov_solution(case):
    rig, mask, physics = case
    y, optim = rig.image(), deepinv.optim
    solver = optim.ADMM(data_fidelity=optim.L2(), prior=optim.Tikhonov(), lambda_reg=0.5, stepsize=1.0, max_iter=60)
    assert_close(solver(y[:, None], physics), rig.project(0 * rig.cube(), y, mask, 0.5), 1e-4)


def test_takes_new_masks_and_the_librarys_noise(case):
    rig, _, physics = case
    x, other = rig.cube(), rig.mask()
    physics.set_noise_model(deepinv.physics.GaussianNoise(0.1))
    assert 0.07 < (physics(x, mask=other)[:, 0] - rig.measure(x, other)).std() < 0.13
    assert_close(physics.A(x)[:, 0], rig.measure(x, other))


@pytest.mark.parametrize("name", ["cut", "blur, tilt and cut"])
def test_cameras_replaced(name):
    from cassi_fast.physics.deepinv import CASSIPhysics

    rig = REAL_RIGS[name]
    z, y, mask = rig.cube(), rig.image(), rig.mask()
    physics = CASSIPhysics(rig.camera(rig.mask()))
    assert_close(physics.prox_l2(z, y[:, None], 2.0, mask, tol=1e-7), rig.project(z, y, mask, 0.5), 1e-4)
    assert_close(physics.A_dagger(y[:, None], gamma=2.0, tol=1e-7), rig.project(0 * z, y, mask, 0.5), 1e-4)
    frame = physics.A(z.double())
    if physics.camera.has_exact_step:
        assert_close(physics.A(physics.A_dagger(frame)), frame)
    else:
        dense = deepinv.physics.LinearPhysics(
            lambda x: rig.measure(x, mask)[:, None], lambda y: rig.adjoint(y[:, 0], mask)
        )
        assert_close(physics.A_dagger(frame, max_iter=10), dense.A_dagger(frame, max_iter=10))
