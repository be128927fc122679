"""From the raw frames of a rig with every imperfection at once to a camera, and from that to reflectances."""

import functools

import numpy as np
import pytest
import tifffile
import torch

import cassi_fast as cf
from cassi_fast.calibration.darks import sensor_from
from cassi_fast.cli import main
from cassi_fast.io.lists import read_table
from tests.calibration.judging import corners, psnr, true_camera
from tests.calibration.raw_rig import RawRig, Scene
from tests.tools import patchwork, relative_error

LASERS = (457, 488, 532, 594, 640)
BANDS = np.linspace(455, 645, 12)


@functools.cache
def bench():
    """The rig, and what a user would record on it."""
    rig, scene = RawRig(), Scene(patchwork(21, 72, 88).numpy(), np.linspace(450, 650, 21))
    return rig, scene, {nm: rig.line(nm) for nm in LASERS}, rig.darks(), rig.white(5), rig.capture(scene)


def lines(*wavelengths):
    return {nm: bench()[2][nm] for nm in wavelengths}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, _, lasers, darks, white, frame = bench()
    (tmp_path / "lasers").mkdir()
    for name, image in {"darks": darks, "white": white, "scene": frame}.items():
        tifffile.imwrite(f"{name}.tif", image)
    for nm, image in lasers.items():
        tifffile.imwrite(f"lasers/laser_{nm}nm.tif", image)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        said = capsys.readouterr()
        assert stopped.value.code == status, said.err
        return said.out + said.err

    return run


def test_raw_files_through_the_two_commands_come_within_2_db_of_the_true_camera(run, tmp_path):
    rig, scene, *_, frame = bench()
    run("calibrate --lasers lasers --dark darks.tif --white white.tif --out rig.safetensors")
    run("reconstruct scene.tif --camera rig.safetensors --out cube.mat --no-picture")
    camera, cube = cf.load("rig.safetensors"), cf.io.read_cube("cube.mat")
    truth = true_camera(rig, camera.wavelengths)
    best = psnr(cf.reconstruct(frame, truth, check=False), rig, truth, scene)
    assert psnr(cube.data, rig, camera, scene) > best - 2
    assert psnr(cf.reconstruct(frame, camera, method="spectral-tv"), rig, camera, scene) > 22  # and both are good
    assert cube.wavelengths == camera.wavelengths and (tmp_path / "rig.png").exists()

    assert np.ptp(corners(rig, camera), axis=0).max() < 0.1  # the curve and the tilt
    assert camera.optics.blur == pytest.approx(rig.blur, abs=0.12)
    assert camera.optics.response == pytest.approx(truth.optics.response, abs=0.1)
    edges = rig.position(camera.wavelengths)[[0, -1]] + np.array([1, -1])  # the outer bands are two pixels wide
    assert edges == pytest.approx([0, rig.extent], abs=0.6)
    assert np.array_equal(camera.sensor.bad, rig.hot)
    dead = camera.sensor.window(torch.from_numpy(rig.dead), camera.detector_shape)
    assert not (camera.blind & ~dead).any() and camera.blind.sum() >= dead.sum() / 2


def test_the_commands_name_what_is_wrong(run):
    np.save("IMG_0532.npy", bench()[2][532])
    for line, message in {
        "": "--mask, --camera, --lasers or --filters",
        "--lasers IMG_0532.npy": "a wavelength in its name",
        "--lasers 532=IMG_0532.npy --lasers lasers/laser_457nm.tif": "three or more wavelengths",
        "--lasers lasers --filters 500=IMG_0532.npy": "a wavelength is probably wrong",
        "--lasers lasers --filters 600=darks.tif --dark darks.tif": "600",
        "--lasers lasers --wavelengths 300:700:10": "where the dispersion is known",
        "--lasers lasers --white white.tif --lamp IMG_0532.npy": "got both",
    }.items():
        assert message in run(f"calibrate {line} --out rig.safetensors", status=1)


def test_filters_and_a_dispersion_along_the_height_without_dark_frames():
    rig = RawRig(extent=24, corner=(12.2, 20.5), cell=2.6, blur=(0.7, 0.7), seed=3)
    camera = cf.calibrate(filters={nm: rig.line(nm, width=10).T for nm in (460, 500, 560, 640)}, wavelengths=BANDS)
    assert camera.axis == "height" and camera.optics.tilt == pytest.approx(rig.tilt, abs=0.1)
    assert camera.offsets == pytest.approx(rig.position(BANDS) - rig.position(BANDS[0]), abs=0.15)
    assert camera.optics.blur == pytest.approx(rig.blur, abs=0.2)
    assert float(camera.sensor.dark.mean()) == pytest.approx(rig.black, abs=3)


@pytest.mark.parametrize("factor", [-1, 0.5])
def test_two_lines_put_a_reversed_dispersion_and_a_wrong_step_right(factor, caplog):
    rig, _, _, darks, *_ = bench()
    camera = cf.calibrate(lasers=lines(488, 594), dark=darks, wavelengths=BANDS, offsets=factor * rig.position(BANDS))
    assert np.ptp(corners(rig, camera)[:, 1]) < 0.15 and "not as given" in caplog.text


def test_one_line_and_a_scene_put_a_reversed_dispersion_right(caplog):
    rig, _, _, darks, _, frame = bench()
    camera = cf.calibrate(frame, lasers=lines(594), dark=darks, wavelengths=BANDS, offsets=-rig.position(BANDS))
    assert np.ptp(corners(rig, camera)[:, 1]) < 0.15 and "not as given" in caplog.text


def test_the_bands_reach_as_far_as_the_light():
    _, _, _, darks, white, _ = bench()
    camera = cf.calibrate(lasers=lines(488, 532, 594), dark=darks, white=white)
    assert camera.wavelengths[0] < 466 and camera.wavelengths[-1] > 630


def test_a_mask_that_overfills_the_sensor():
    rig = RawRig(field=(72, 120), sensor=(60, 80), corner=(-5.3, -6.4))
    lasers, scene = {nm: rig.line(nm) for nm in (455, 520, 645)}, lambda nm: nm / 1000
    with pytest.raises(ValueError, match="hides its black level"):
        cf.calibrate(lasers=lasers)
    camera = cf.calibrate(lasers=lasers, dark=rig.darks(), white=rig.white())
    assert camera.sensor.origin[1] < -20 and np.ptp(corners(rig, camera), axis=0).max() < 0.1
    frame, cube = rig.capture(scene), scene(torch.tensor(camera.wavelengths))[:, None, None]
    light, valid = (
        camera.sensor.window(part, camera.detector_shape) for part in camera.sensor.cleaned(torch.tensor(1.0 * frame))
    )
    valid &= ~camera.blind
    assert valid.sum() > 0.95 * frame.size
    assert relative_error(camera(cube.expand(-1, *camera.scene_shape))[valid], light[valid]) < 0.03


def test_a_saturated_line_is_refused():
    rig, _, _, darks, *_ = bench()
    with pytest.raises(ValueError, match="532 nm to be unsaturated"):
        cf.calibrate(lasers=lines(457, 640) | {532: rig.line(532, level=6000)}, dark=darks)


def test_dark_frames_tell_bad_pixels_from_a_glow_and_a_cosmic_ray():
    rows, columns = torch.meshgrid(torch.arange(60.0), torch.arange(90.0), indexing="ij")
    level = 100 + 60 * (-(rows**2 + columns**2) / 900).exp() + 30 * (columns == 50)
    darks = level + 3 * torch.randn(10, 60, 90)
    darks[:, 5, 5] += 200
    darks[:, 20, 30] = 0
    darks[:, 30, 40] += 80 * (-1) ** torch.arange(10)
    darks[3, 40, 60] = 4095
    darks[2, 50, 70] = torch.nan
    sensor = sensor_from(darks.round())
    assert sensor.bad.nonzero().tolist() == [[5, 5], [20, 30], [30, 40], [50, 70]]
    assert (sensor.dark - level)[~sensor.bad].abs().max() < 5


def test_dark_frames_apply_to_a_raw_mask_and_a_crop_is_kept(run):
    mask, scene = (torch.rand(40, 48) < 0.5).float(), patchwork(6, 40, 48)
    camera, dark = cf.CASSI(mask, 6), 300 + np.random.default_rng(0).normal(0, 2, (50, 70))
    dark[20, 20] = 3000
    for name, light in (("mask", 1000 * mask), ("raw", 1000 * camera(scene))):
        np.save(name, dark + np.pad(light, ((4, 6), (3, 67 - light.shape[1]))))
    np.save("dark", dark)
    options = "--mask mask.npy --mask-crop 4:44,3:51 --crop 4:44,3:61 --step 2 --dark dark.npy"
    run(f"calibrate {options} --out rig.safetensors --no-picture")
    rig = cf.load("rig.safetensors")
    assert (rig.mask - mask).abs().gt(1e-4).nonzero().tolist() == [[16, 17]] and 0.2 < rig.mask[16, 17] < 0.8
    quick = "--method gap-tv --iterations 5 --no-check --no-picture"
    run(f"reconstruct raw.npy --camera rig.safetensors --out a.npy {quick}")
    run(f"reconstruct raw.npy {options} --out b.npy {quick}")
    cube = cf.reconstruct(np.load("raw.npy"), rig, method="gap-tv", iterations=5)
    for name in ("a.npy", "b.npy"):
        np.testing.assert_allclose(cf.io.read_cube(name).data, cube, atol=0.05)


@pytest.mark.parametrize("given", ["white", "table", "gains"])
def test_a_lamp_is_folded_into_the_camera(given):
    wavelengths, scene = np.arange(450, 650, 10), patchwork(20, 64, 80)
    camera, lamp = cf.CASSI(cf.random_mask((64, 80)), wavelengths=wavelengths), bench()[0].lamp
    gains = torch.tensor(lamp(wavelengths) / lamp(wavelengths).max()).float()[:, None, None]
    fine = np.arange(400.0, 700)
    known = {
        "white": {"white": camera(gains.expand_as(scene))},
        "table": {"lamp": np.c_[fine, lamp(fine)]},
        "gains": {"lamp": lamp(wavelengths)},
    }
    with pytest.raises(ValueError, match="in its first column"):
        cf.calibrate(camera=camera, lamp=np.c_[lamp(fine), fine])
    y = camera(gains * scene)
    divided = cf.metrics.psnr(cf.reconstruct(y, camera, method="spectral-tv") / gains, scene)
    for optics in (True, False):
        rig = cf.calibrate(camera=camera, optics=optics, **known[given])
        assert bool(rig.optics) == optics
        assert cf.metrics.psnr(cf.reconstruct(y, rig, method="spectral-tv"), scene) > divided + 1


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("450,0.5\n,\n460,1e-1\n", "utf-8"),
        ('"nm";"power"\r\n"450";"0.5"\r\n"460";"0.1"\r\n', "utf-8-sig"),
        ("Integration: 5 µs\n>>>Begin<<<\n450\t0.5\n460\t0.1\n>>>End<<<\n", "latin-1"),
        ("nm\tpower\r\n450\t0.5\r\n460\t0.1\r\n", "utf-16"),
    ],
)
def test_a_spectrometers_table_is_read(text, encoding, tmp_path):
    (file := tmp_path / "lamp.txt").write_bytes(text.encode(encoding))
    assert read_table(file).tolist() == [[450, 0.5], [460, 0.1]]
    file.write_bytes(text.replace("0.5", "0,5").encode(encoding))
    with pytest.raises(ValueError, match="line"):
        read_table(file)
