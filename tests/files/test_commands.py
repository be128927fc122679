import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

import cassi_fast as cf
from cassi_fast.io import read_cube, read_frame
from cassi_fast.workflows.still_life import still_life
from tests import golden
from tests.files import savers

WAVELENGTHS = (450, 490, 530, 570, 610, 650)
QUICK = "--step 2 --method gap-tv --iterations 5 --no-picture"


def band_sum(cube, mask, step=2):
    last = step * (len(cube) - 1)
    return sum(np.pad(band * mask, ((0, 0), (step * i, last - step * i))) for i, band in enumerate(cube))


@pytest.fixture(scope="module")
def scene():
    return still_life(32, WAVELENGTHS)


@pytest.fixture
def mask(rng):
    mask = rng.random((32, 32)) < 0.5
    np.save("mask.npy", mask)
    return mask


@pytest.fixture
def frame(scene, mask):
    """12-bit counts in y.npy, of the scene in truth.mat."""
    frame = (1000 * band_sum(scene, mask)).astype("u2")
    np.save("y.npy", frame)
    scipy.io.savemat("truth.mat", {"img": scene.transpose(1, 2, 0), "wavelengths": WAVELENGTHS})
    return frame


def test_simulate_reconstruct_evaluate(run, scene, mask, frame):
    run("simulate truth.mat --mask mask.npy --step 1 --out y.mat")
    np.testing.assert_allclose(read_frame("y.mat"), band_sum(scene, mask, 1), rtol=1e-5)
    said = run("reconstruct y.mat --mask mask.npy --out cube.hdr").out
    assert "32 × 32 × 6 bands, step 1" in said and "anycam" in said and Path("cube.png").exists()
    cube = read_cube("cube.hdr")
    assert cube.wavelengths == WAVELENGTHS

    said = run("evaluate cube.hdr --truth truth.mat --measurement y.mat --mask mask.npy --format json").out
    scores = json.loads(said)["scenes"]["cube"]
    assert scores["PSNR"] == pytest.approx(np.mean(-10 * np.log10(((cube.data - scene) ** 2).mean((1, 2)))))
    assert scores["PSNR"] > 20
    y = band_sum(scene, mask, 1)
    assert scores["residual"] == pytest.approx(
        np.linalg.norm(band_sum(cube.data, mask, 1) - y) / np.linalg.norm(y), abs=1e-6
    )
    direct = cf.evaluate("truth.mat", mask="mask.npy", step=1, pictures="sheets")
    assert direct.mean["PSNR"] == pytest.approx(scores["PSNR"]) and Path("sheets/truth.png").exists()


def test_the_same_data_gives_the_same_cube_in_the_frames_units(run, folder, mask, frame):
    Image.fromarray(frame).save("é y.PNG")
    savers.matlab_73(folder / "y.mat", frame.astype(float), "meas")
    Image.fromarray(mask * np.uint8(255)).save("mask.png")
    sheared = np.stack([np.pad(mask, ((0, 0), (2 * i, 10 - 2 * i))) for i in range(6)], -1)
    savers.matlab_73(folder / "mask.mat", sheared.astype("f4"), "mask_3d_shift")
    run(f"reconstruct y.npy --mask mask.npy --out a.npy {QUICK}")
    run(f"reconstruct --mask mask.png --out b.tif {QUICK}", "é y.PNG")
    run(f"reconstruct y.mat --mask mask.mat --out c.mat {QUICK.replace('--step 2', '')}")
    first = read_cube("a.npy").data
    assert band_sum(first, mask).mean() == pytest.approx(frame.mean(), rel=0.05)
    for name in ("b.tif", "c.mat"):
        np.testing.assert_allclose(read_cube(name).data, first, atol=0.01)


def test_raw_frames(run, rng, frame):
    dark = rng.integers(50, 99, (40, 50), "u2")
    bad = np.pad(rng.random(frame.shape) < 0.02, 4)
    np.save("dark.npy", dark)
    np.save("bad.npy", bad)
    np.save("raw.npy", np.where(bad, np.nan, np.pad(frame, 4) + dark))
    run(
        f"reconstruct raw.npy --mask mask.npy --out a.npy --dark dark.npy --bad-pixels bad.npy --crop 4:36,4:46 {QUICK}"
    )
    camera = cf.CASSI(np.load("mask.npy"), bands=6)
    expected = cf.reconstruct(frame, camera, method="gap-tv", iterations=5, valid=~bad[4:-4, 4:-4])
    np.testing.assert_allclose(read_cube("a.npy").data, expected, atol=0.01)


def test_weights_give_the_geometry_and_load_once(run, refused, monkeypatch, mask, frame):
    cf.save(cf.LDMDUN(stages=2, bands=6, wavelengths=WAVELENGTHS, prior="none"), "model.safetensors")
    np.save("other.npy", frame // 2)
    load, loads = cf.load, []
    monkeypatch.setattr(cf, "load", lambda *args, **kwargs: loads.append(args) or load(*args, **kwargs))
    said = run("reconstruct y.npy other.npy --mask mask.npy --weights model.safetensors --out out --no-picture").out
    assert len(loads) == 1 and "from the weights" in said and "ldm-dun" in said
    cube = read_cube("out/y.mat")
    assert cube.wavelengths == WAVELENGTHS
    np.testing.assert_allclose(cube.data, cf.reconstruct(frame, cf.CASSI(mask, bands=6), weights="model.safetensors"))

    command = "reconstruct y.npy other.npy --mask mask.npy --weights model.safetensors --out new"
    assert "made for 6 bands" in refused(f"{command} --step 1")
    np.save("wide.npy", np.ones((32, 86)))
    assert "from the weights" in refused(command.replace("y.npy other.npy", "wide.npy"))


def test_a_bad_file_among_many_is_reported_and_the_rest_finish(run, folder, frame):
    (folder / "in").mkdir()
    for name, array in {"1": frame[1:], "2": frame, "3": frame[:, 2:], "10": frame}.items():
        np.save(f"in/{name}.npy", array)
    (folder / "in/4.mat").touch()
    result = run(f"reconstruct in --mask mask.npy --out out --format tif {QUICK}", status=1)
    assert sorted(file.name for file in (folder / "out").glob("[!.]*")) == ["10.tif", "2.tif"]
    assert [line.split(":")[1].strip() for line in result.err.splitlines()] == [
        *(str(Path("in", name)) for name in ("1.npy", "3.npy", "4.mat")),
        "3 of 5 inputs failed",
    ]
    with pytest.raises(cf.BatchError) as caught:
        cf.reconstruct_files("in", mask="mask.npy", out="again", step=2, iterations=1, picture=False)
    assert len(caught.value.failures) == 3 and caught.value.results == [Path("again/2.mat"), Path("again/10.mat")]


def test_inputs_are_never_replaced_and_other_files_only_on_request(run, refused, folder, frame):
    (folder / "link.npy").symlink_to("y.npy")
    for name in ("y.npy", "mask.npy", "link.npy", "sub/../y.npy"):
        assert "is an input" in refused(f"reconstruct y.npy --mask mask.npy --out {name} --overwrite {QUICK}")
    (folder / "cube.png").write_text("mine")
    assert "--overwrite" in refused("reconstruct y.npy --mask mask.npy --out cube.mat --step 2")
    run("reconstruct y.npy --mask mask.npy --out cube.mat --step 2 --iterations 1 --overwrite")
    Image.fromarray(frame).save("y.png")
    assert "two outputs" in refused(f"reconstruct y.npy y.png --mask mask.npy --out out {QUICK}")
    run("reconstruct y.png --mask mask.npy --out y.mat --step 2 --iterations 1 --overwrite")
    np.testing.assert_array_equal(read_frame("y.png"), frame)
    assert (folder / "y_sheet.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy --mask mask.npy", "missing.npy: no such file"),
        ("empty.mat --mask mask.npy", "empty.mat: the file is empty"),
        ("text.mat --mask mask.npy", "text.mat"),
        ("nan.npy --mask mask.npy", "NaN"),
        ("y.npy --mask nan.npy", "NaN"),
        ("y.npy --mask zero.npy", "lets light through"),
        ("mask.npy --mask y.npy", "does not fit"),
        ("truth.mat --mask mask.npy", "2-D frame, found img"),
        ("y.npy --mask mask.npy", "--bands or --step"),
        ("y.npy --mask mask.npy --step 2 --method best", "gap-tv"),
        ("y.npy --mask mask.npy --step 2 --device abacus", "abacus"),
        ("y.npy --mask mask.npy --step 2 --crop 0:99,:", "within the 32 rows"),
        ("y.npy --mask mask.npy --step 2 --crop 5", "TOP:BOTTOM"),
        ("y.npy --mask mask.npy --step 2 --points 40,1", "within 32 rows"),
        ("y.npy --mask mask.npy --step 2 --dark mask.npy", "dark frame"),
        ("y.npy --mask mask.npy --step 2 --bad-pixels y.npy", "non-zero at the bad pixels"),
        ("y.npy --mask mask.npy --step 2 --wavelengths 400:700:0", "FIRST:LAST:STEP"),
        ("y.npy --mask mask.npy --wavelengths 0,450,500", "in nm or µm"),
        ("y.npy --mask mask.npy --step nan", "step"),
        ("y.npy --mask mask.npy --step inf", "step"),
        ("y.npy --mask mask.npy --weights code.pth", "code.pth"),
    ],
)
def test_bad_input_gets_one_line(refused, folder, frame, arguments, message):
    class Marker:
        def __reduce__(self):
            return open, ("unpickled", "w")

    (folder / "empty.mat").touch()
    (folder / "text.mat").write_text("<html>Not found</html>")
    np.save("nan.npy", np.where(frame == frame.max(), np.nan, frame))
    np.save("zero.npy", np.zeros((32, 32)))
    torch.save({"model": Marker()}, "code.pth")
    assert message in refused(f"reconstruct {arguments} --out new/cube.mat")


def test_noise_repeats_with_its_seed(run, frame):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run(f"simulate truth.mat --mask mask.npy --out {name}.npy --photons 1000 --bits 8 --seed {seed}")
    a, b, c = (np.load(f"{name}.npy") for name in "abc")
    assert (a == b).all() and (a != c).any() and len(np.unique(a)) <= 256
    assert a.mean() == pytest.approx(frame.mean() / 1000, rel=0.02)


def test_convert_keeps_values_unless_it_resamples(run, folder, scene):
    counts = (scene * 65535).astype("u2")
    savers.band_folder(folder / "bands", counts.transpose(1, 2, 0))
    run("convert bands --out a.hdr --wavelengths 450:650:40")
    np.testing.assert_array_equal(read_cube("a.hdr").data, counts, strict=True)
    assert "divided by 65535" in run("convert a.hdr --out b.mat --resample 470,650 --crop 2:30,:20").out
    expected = np.stack([scene[:2].mean(0), scene[5]], -1)[2:30, :20]
    np.testing.assert_allclose(scipy.io.loadmat("b.mat")["img"], expected, atol=2e-5)
    run("convert a.hdr --out a.png")
    np.testing.assert_array_equal(Image.open("a.png"), cf.plots.srgb(counts, WAVELENGTHS))


def test_scores_do_not_depend_on_the_truths_units(refused, scene):
    counts = (scene * 65535).astype("u2").transpose(1, 2, 0)
    np.save("truth.npy", counts)
    np.save("unit.npy", counts / 65535 + 0.01)
    np.save("counts.npy", counts + 655.35)
    for name in ("unit.npy", "counts.npy"):
        assert cf.evaluate(name, truth="truth.npy").mean["PSNR"] == pytest.approx(40, abs=1e-3)
    np.save("12-bit.npy", counts / 16)
    assert "--peak" in refused("evaluate 12-bit.npy --truth truth.npy")
    assert "--peak" in refused("evaluate counts.npy --truth counts.npy")
    np.save("12-bit truth.npy", counts // 16)
    assert "--peak" in refused("evaluate 12-bit.npy --truth", "12-bit truth.npy")
    assert cf.evaluate("counts.npy", truth="truth.npy", peak=65535).mean["RMSE"] == pytest.approx(655.35, rel=1e-4)


def test_one_peak_serves_simulate_and_evaluate(run, scene, mask):
    counts = (scene * 16383).astype("u2").transpose(1, 2, 0)
    np.save("truth.npy", counts)
    run("simulate truth.npy --peak 16383 --mask mask.npy --out y.mat")
    run(f"reconstruct y.mat --mask mask.npy --out cube.mat {QUICK}")
    errors = ((scipy.io.loadmat("cube.mat")["img"] - counts / 16383) ** 2).mean((0, 1))
    scores = cf.evaluate("cube.mat", truth="truth.npy", peak=16383).mean
    assert scores["PSNR"] == pytest.approx(np.mean(-10 * np.log10(errors)))
    np.save("dim.npy", counts / 10)
    expected = 0.9 * np.sqrt((counts**2.0).mean())
    assert cf.evaluate("dim.npy", truth="truth.npy", peak=16383).mean["RMSE"] == pytest.approx(expected, rel=1e-4)


def test_an_estimate_with_its_bands_first_meets_a_truth_with_them_last(refused, scene):
    np.save("first.npy", scene[None] + 0.01)
    np.save("truth.npy", scene.transpose(1, 2, 0))
    assert "--band-axis" in refused("evaluate first.npy --truth truth.npy")
    assert cf.evaluate("first.npy", truth="truth.npy", band_axis=0).mean["PSNR"] == pytest.approx(40, abs=1e-3)


def test_a_folders_only_truth_is_not_taken_for_other_scenes(refused, folder, scene):
    for name in ("ours/a.mat", "ours/b.mat", "truths/a.mat"):
        cf.io.write_cube(name, cf.io.Cube(scene))
    assert "one truth named b in truths" in refused("evaluate ours --truth truths")
    assert list(cf.evaluate("ours", truth="truths/a.mat").scenes) == ["a", "b"]


def test_a_mask_among_the_inputs_is_passed_over_unless_its_file_holds_one(run, folder, scene, mask, frame):
    cf.io.write_cube("scenes/a.mat", cf.io.Cube(scene))
    np.save("scenes/mask.npy", np.dstack([mask] * 6))
    assert list(cf.evaluate("scenes", mask="scenes/mask.npy", method="gap-tv").scenes) == ["a"]
    assert cf.simulate("scenes", mask="scenes/mask.npy", out="shots_0.5") == [Path("shots_0.5/a.mat")]
    scipy.io.savemat("shots_0.5/b.mat", {"meas": frame, "mask": mask})
    scipy.io.savemat("shots_0.5/dark.mat", {"meas": 0 * frame})
    run(f"reconstruct shots_0.5 --mask shots_0.5/b.mat --dark shots_0.5/dark.mat --out cubes {QUICK}")
    assert sorted(file.name for file in (folder / "cubes").iterdir()) == ["a.mat", "b.mat"]


def test_lists_come_from_their_own_variables_and_in_nanometres(run, refused, scene, mask, frame):
    scipy.io.savemat("rig.mat", {"offsets": np.arange(6), "wavelengths": np.divide(WAVELENGTHS, 1000)})
    run("simulate truth.mat --mask mask.npy --offsets rig.mat --out y.mat")
    np.testing.assert_allclose(read_frame("y.mat"), band_sum(scene, mask, 1), rtol=1e-5)
    run(f"reconstruct y.npy --mask mask.npy --wavelengths rig.mat --out cube.tif {QUICK}")
    assert read_cube("cube.tif").wavelengths == WAVELENGTHS
    assert "6 bands as in the measurement file" in refused("reconstruct y.mat --mask mask.npy --bands 2 --out a.mat")


def test_train_takes_lists_as_the_other_commands_do(run, monkeypatch, frame):
    recipes = []
    monkeypatch.setattr("cassi_fast.training.trainer.train", lambda recipe, out: recipes.append(recipe))
    np.save("microns.npy", np.divide(WAVELENGTHS, 1000))
    run("train --data truth.mat --out run --wavelengths microns.npy --offsets 0:5:1")
    assert recipes[0].model == {"wavelengths": list(WAVELENGTHS), "offsets": list(range(6))}


def test_an_output_that_cannot_be_written_is_refused_before_the_work(run, frame):
    said = run(f"reconstruct y.npy --mask mask.npy --out y.npy/cube.mat {QUICK}", status=1)
    assert "y.npy is not a folder" in said.err and not said.out


def test_tables_pair_scenes_by_name_and_keep_names_as_text(run, folder, scene):
    for side in ("ours", "truth"):
        (folder / side).mkdir()
        for index, name in enumerate(["=1+1", "[red]a", "same"]):
            error = 0.1 ** (index + 1) if side == "ours" and name != "same" else 0
            np.save(f"{side}/{name}.npy", np.roll(scene, index, 1).transpose(1, 2, 0).astype(float) + error)
    (folder / "ours/broken.npy").touch()
    (folder / "truth/broken.npy").touch()
    said = run("evaluate ours --truth truth --out scores.csv", status=1)
    assert "[red]a" in said.out and "40.00" in said.out and "broken.npy" in said.err
    rows = list(csv.DictReader((folder / "scores.csv").read_text().splitlines()))
    assert [row["scene"] for row in rows] == ["'=1+1", "[red]a", "same", "mean"]
    assert [float(row["RMSE"]) for row in rows] == pytest.approx([0.1, 0.01, 0, 0.11 / 3], abs=1e-6)
    assert json.loads(run("evaluate ours/same.npy --truth truth --format json").out)["mean"]["PSNR"] == "inf"


def test_the_benchmark_protocol(run, folder):
    """Dark scenes, the calibrated mask and the papers' scores, with the network's output left as it is."""
    inputs = np.load(golden.HERE / "inputs.npz")
    truth = torch.from_numpy(inputs["truth"]).float() / 255 / 20
    (folder / "TSA_simu_data/Truth").mkdir(parents=True)
    for number, cube in enumerate(truth, 1):
        scipy.io.savemat(f"TSA_simu_data/Truth/scene{number:02}.mat", {"img": cube.permute(1, 2, 0).numpy()})
    scipy.io.savemat("TSA_simu_data/mask.mat", {"mask": inputs["mask"]})
    scipy.io.savemat("TSA_simu_data/mask_3d_shift.mat", {"mask_3d_shift": inputs["calibrated"].transpose(1, 2, 0)})
    torch.save(golden.checkpoint("simN-phase2"), "model.pth")

    said = json.loads(run("evaluate TSA_simu_data --weights model.pth --stages 5 --format json").out)
    camera = cf.CASSI(inputs["calibrated"], sheared=True)
    with torch.no_grad():
        cubes = cf.load("model.pth", stages=5)(camera(truth), camera)
    assert list(said["scenes"]) == ["scene01", "scene02"]
    assert said["mean"]["PSNR"] == pytest.approx(
        cf.metrics.psnr(cubes, truth, variant="benchmark").mean().item(), abs=1e-3
    )


def test_iqa_scores_the_srgb_rendering(run, refused, monkeypatch, scene, frame):
    """With a stand-in for pyiqa, whose weights are a download."""
    monkeypatch.setitem(sys.modules, "pyiqa", None)
    assert "[iqa]" in refused("evaluate truth.mat --iqa")
    channel = {"niqe": 0, "musiq": 2}
    pyiqa = SimpleNamespace(create_metric=lambda name, device: lambda batch: batch[0, channel[name]].mean())
    monkeypatch.setitem(sys.modules, "pyiqa", pyiqa)
    red, _, blue = cf.plots.srgb(scene, WAVELENGTHS).mean((0, 1)) / 255
    assert cf.evaluate("truth.mat", iqa=True).mean == pytest.approx({"NIQE": red, "MUSIQ": blue})


def test_demo_replaces_only_its_own_picture(run, refused, folder):
    said = run("demo --size 32 --method spectral-tv").out
    assert "dB" in said and str(folder.resolve() / "cassi-fast-demo.png") in said
    assert cf.demo(size=64, method="spectral-tv").psnr > 20
    Image.new("L", (4, 4)).save("mine.png")
    assert "--overwrite" in refused("demo --size 32 --out mine.png")


@pytest.mark.parametrize(
    ("line", "slow"),
    [
        ("reconstruct y.npy --mask mask.npy --out cube.mat --weights model.safetensors --device cpu", set()),
        ("evaluate truth.mat --truth truth.mat", {"matplotlib"}),
        ("convert truth.mat --out truth.png", {"torch", "matplotlib"}),
        ("evaluate --help", {"torch", "numpy"}),
    ],
)
def test_commands_import_nothing_slow_that_they_do_not_need(monkeypatch, frame, line, slow):
    cf.save(cf.LDMDUN(stages=2, bands=6, prior="none"), "model.safetensors")
    monkeypatch.setenv("PYTHONPATH", str(Path(cf.__file__).parents[1]), prepend=os.pathsep)
    code = "import atexit, sys, cassi_fast.cli; atexit.register(lambda: print(*sys.modules)); cassi_fast.cli.main()"
    said = subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True, check=True, text=True)
    modules = set(said.stdout.splitlines()[-1].split())
    assert "typer" in modules
    assert not modules & {*slow, "torch._dynamo", "colour", "torchmetrics", "matplotlib.pyplot", "cassi_fast.training"}


@pytest.mark.parametrize(
    ("capture", "mask_file", "bands"), [("tsa/scene1", "tsa/mask660", 28), ("smem/fern_root", "smem/mask", 24)]
)
def test_real_captures_need_no_options(run, real_data, capture, mask_file, bands):
    files = real_data / f"{capture}.mat", "--mask", real_data / f"{mask_file}.mat"
    run("reconstruct --out cube.mat --method gap-tv --iterations 2 --no-picture", *files)
    assert scipy.io.loadmat("cube.mat")["img"].shape == (660, 660, bands)


def test_running_out_of_memory_is_one_line(refused, mask, scene, monkeypatch):
    np.save("frame.npy", band_sum(scene, mask))
    monkeypatch.setattr(cf.Reconstructor, "__call__", lambda *_, **__: torch.empty(2**60))
    assert "allocate memory" in refused(f"reconstruct frame.npy --mask mask.npy --out cube.npy {QUICK}")


def test_the_command_checks_the_camera_for_every_method(run, refused, rng):
    mask, scene = rng.random((64, 64)) < 0.5, still_life(64, WAVELENGTHS)
    np.save("mask.npy", mask)
    np.save("other.npy", rng.random((64, 64)) < 0.5)
    np.save("y.npy", band_sum(scene, np.flipud(mask)))
    said = run(f"reconstruct y.npy --mask mask.npy --out a.npy {QUICK}").out
    assert "check: the mask's file is mirrored across" in said and "residual" in said
    assert "check:" not in run(f"reconstruct y.npy --mask mask.npy --out b.npy --no-check {QUICK}").out
    for name, used in (("a.npy", np.flipud(mask)), ("b.npy", mask)):
        expected = cf.reconstruct(np.load("y.npy"), cf.CASSI(used, 6), method="gap-tv", iterations=5)
        np.testing.assert_allclose(read_cube(name).data, expected, atol=1e-5)
    assert "--no-check" in refused(f"reconstruct y.npy --mask other.npy --out c.npy {QUICK}")


def test_assumed_wavelengths_colour_the_picture_but_are_not_written(run, mask):
    np.save("y.npy", band_sum(np.ones((28, 32, 32)), mask))
    run("reconstruct y.npy --mask mask.npy --out cube.mat --iterations 2")
    assert read_cube("cube.mat").wavelengths is None
    title = Image.open("cube.png").info["Title"]
    assert "wavelengths assumed" in title and "residual" in title
