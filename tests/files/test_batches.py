"""The commands with several views, stacks of frames, and batches that are divided, stopped and resumed."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import scipy.io
import tifffile
import torch
from PIL import Image

import cassi_fast as cf
from cassi_fast.io import read_cube, read_frame
from cassi_fast.io.recordings import frames_in, side_images_in
from cassi_fast.workflows import reconstructing
from cassi_fast.workflows.still_life import still_life
from tests.files import savers

WAVELENGTHS = (450, 490, 530, 570, 610, 650)
QUICK = "--step 2 --method gap-tv --iterations 5 --no-picture --no-check"
OPTIONS = {"mask": "m1.npy", "step": 2, "method": "gap-tv", "iterations": 5, "picture": False, "check": False}
RESPONSE = np.array([[0, 0, 0.1, 0.6, 1, 0.5], [0.1, 0.5, 1, 0.6, 0.1, 0], [1, 0.6, 0.1, 0, 0, 0]])
WORLD = still_life(40, WAVELENGTHS)
PAN = np.stack([WORLD[:, 4:36, left : left + 32] for left in range(4)])


@pytest.fixture
def cameras(rng):
    for name in ("m1", "m2"):
        np.save(f"{name}.npy", rng.random((32, 32)) < 0.5)
    np.savetxt("rgb.csv", np.c_[WAVELENGTHS, RESPONSE.T], delimiter=",", header="nm,red,green,blue")
    for number, scene in enumerate(PAN[:2]):
        cf.io.write_cube(f"scenes/{'ab'[number]}.mat", cf.io.Cube(scene, WAVELENGTHS))
    return [cf.CASSI(np.load(f"{name}.npy"), 6) for name in ("m1", "m2")] + [cf.SideCamera(RESPONSE)]


def seen(camera, cubes=PAN):
    return camera(torch.from_numpy(cubes)).numpy()


def expected(y, camera, **options):
    return cf.reconstruct(y, camera, method="gap-tv", iterations=5, check=False, **options)


def cubes_in(folder):
    return np.stack([read_cube(path).data for path in cf.io.find_cubes(folder)])


@pytest.mark.parametrize("views", ["--mask m1.npy --mask m2.npy --response rgb.csv", "--camera rig.safetensors"])
def test_views_go_through_simulate_reconstruct_and_evaluate(run, cameras, views):
    cf.save(cameras, "rig.safetensors")
    run(f"simulate scenes {views} --out y")
    np.testing.assert_allclose(read_frame("y/shot2/b.mat"), seen(cameras[1])[1], atol=1e-5)
    method = "--method gap-tv --iterations 5 --no-check --no-picture"
    said = run(f"reconstruct y/shot1 y/shot2 --side y/side {views} --out cubes {method}").out
    assert "view 3: " in said
    np.testing.assert_allclose(cubes_in("cubes"), expected([seen(c)[:2] for c in cameras], cameras), atol=1e-4)
    scores = json.loads(run(f"evaluate scenes/a.mat {views} --method gap-tv --format json").out)["mean"]
    assert scores["PSNR"] > cf.evaluate("scenes/a.mat", mask="m1.npy", method="gap-tv").mean["PSNR"] + 5


def test_a_lone_scene_gets_a_file_for_each_view(cameras):
    written = cf.simulate("scenes/a.mat", mask="m1.npy", response="rgb.csv", out="y.tif")
    assert written == [Path("y.tif"), Path("y_side.tif")]
    np.testing.assert_allclose(side_images_in("y_side.tif", 1).read(0), seen(cameras[2])[0], atol=1e-5)


@pytest.mark.parametrize(
    "table", [RESPONSE, RESPONSE.T, np.c_[np.divide(WAVELENGTHS, 1000), RESPONSE.T].repeat(2, 0)[1:]]
)
def test_a_response_in_any_layout(cameras, table):
    table = table + np.linspace(0, 1e-9, len(table))[:, None]
    np.savetxt("response.txt", table)
    cf.simulate("scenes/a.mat", mask="m1.npy", response="response.txt", out="y.npy")
    np.testing.assert_allclose(np.load("y_side.npy"), seen(cameras[2])[0].transpose(1, 2, 0), atol=1e-4)


def test_a_response_with_a_bad_first_row_is_refused(refused, cameras):
    Path("bad.csv").write_text(Path("rgb.csv").read_text().replace(",0.000000000000000000e+00,", ",n/a,", 1))
    assert "line 2" in refused("simulate scenes/a.mat --mask m1.npy --response bad.csv --out y.npy")


def test_side_images_as_cameras_save_them(rng):
    images = rng.integers(0, 60000, (2, 9, 11, 3), "u2")
    Path("deep.png").write_bytes(imagecodecs.png_encode(np.dstack([images[0], images[0, ..., :1]])))
    tifffile.imwrite("planar.tif", images[0].transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    scipy.io.savemat("both.mat", {"meas": np.ones((9, 20)), "rgb": images[0]})
    for name in ("deep.png", "planar.tif", "both.mat"):
        np.testing.assert_array_equal(side_images_in(name, 1).read(0), images[0].transpose(2, 0, 1))
    tifffile.imwrite("film.tif", images, photometric="rgb")
    scipy.io.savemat("film.mat", {"film": images.transpose(1, 2, 3, 0)})
    for name in ("film.tif", "film.mat"):
        np.testing.assert_array_equal(side_images_in(name, 2).read(1), images[1].transpose(2, 0, 1))
    Image.new("RGB", (11, 9), (90, 90, 90)).save("grey.jpg")
    np.testing.assert_allclose(side_images_in("grey.jpg", 1).read(0), np.full((1, 9, 11), 90), atol=1)


def page_by_page(path, frames):
    for frame in frames:
        tifffile.imwrite(path, frame, append=True, compression="zlib")


def hdf5(path, frames):
    with h5py.File(path, "w") as file:
        file["run/frames"] = frames


STREAMED = {
    "whole.tif": lambda path, frames: tifffile.imwrite(path, frames, photometric="minisblack"),
    "pages.tif": page_by_page,
    "imagej.tif": lambda path, frames: tifffile.imwrite(path, frames, imagej=True, truncate=True, byteorder=">"),
    "first.npy": np.save,
    "last.npy": lambda path, frames: np.save(path, frames.transpose(1, 2, 0)),
    "run.h5": hdf5,
    "new.mat": lambda path, frames: savers.matlab_73(Path(path), frames.transpose(1, 2, 0), "meas"),
}


@pytest.mark.parametrize("name", [*STREAMED, "old.mat"])
def test_stacks_are_read_a_frame_at_a_time(rng, name):
    frames = rng.integers(0, 4096, (40, 200, 400), "u2")
    STREAMED.get(name, lambda path, frames: scipy.io.savemat(path, {"meas": frames.transpose(1, 2, 0)}))(name, frames)
    recording = frames_in(name, lambda shape: shape == (200, 400))
    tracemalloc.start()
    for index in (*range(15, 40), 3):
        np.testing.assert_array_equal(recording.read(index), frames[index])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.count == 40 and (peak < frames.nbytes / 2 or name not in STREAMED)


@pytest.mark.parametrize("temporal", [False, True])
def test_a_stack_gives_a_cube_for_each_frame(run, folder, cameras, temporal):
    tifffile.imwrite("run.tif", seen(cameras[0]), photometric="minisblack")
    run(f"reconstruct run.tif --mask m1.npy --out cubes {QUICK.replace('--no-picture', '--temporal' * temporal)}")
    names = sorted(path.name for path in (folder / "cubes").iterdir())
    assert names == ["run_0001.mat", "run_0001.png", "run_0002.mat", "run_0003.mat", "run_0004.mat"]
    np.testing.assert_allclose(cubes_in("cubes"), expected(seen(cameras[0]), cameras[0], temporal=temporal), atol=1e-5)


def test_masks_take_turns_in_a_stack(run, refused, cameras):
    shots = [seen(camera)[:2] for camera in cameras[:2]]
    np.save("run.npy", np.stack(shots, 1).reshape(4, 32, 42))
    run(f"reconstruct run.npy --mask m1.npy --mask m2.npy --out cubes {QUICK}")
    np.testing.assert_allclose(cubes_in("cubes"), expected(shots, cameras[:2]), atol=1e-5)
    assert "each of 3 masks" in refused(
        f"reconstruct run.npy --mask m1.npy --mask m2.npy --mask m1.npy --out x {QUICK}"
    )
    np.save("rgb.npy", seen(cameras[2])[:3])
    assert "each of 4 frames" in refused(f"reconstruct run.npy --mask m1.npy --side rgb.npy --out x {QUICK}")
    assert "one --side" in refused(f"reconstruct run.npy --mask m1.npy --response rgb.csv --out x {QUICK}")


def test_a_cube_is_written_while_the_next_is_made(monkeypatch, cameras):
    np.save("run.npy", seen(cameras[0])[:2])
    both, call, write = threading.Barrier(2, timeout=20), cf.Reconstructor.__call__, reconstructing.write_cube
    calls = []

    def meeting(function, number):
        return lambda *a, **k: (
            calls.append(function),
            calls.count(function) == number and both.wait(),
            function(*a, **k),
        )[2]

    monkeypatch.setattr(cf.Reconstructor, "__call__", meeting(call, 2))
    monkeypatch.setattr(reconstructing, "write_cube", meeting(write, 1))
    assert len(cf.reconstruct_files("run.npy", out="cubes", **OPTIONS)) == 2


@pytest.fixture
def stopping(monkeypatch):
    """Counts the reconstructions, and presses Ctrl-C during the third."""
    call, calls = cf.Reconstructor.__call__, []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return call(*arguments, **options)

    monkeypatch.setattr(cf.Reconstructor, "__call__", counted)
    return calls


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stopped_batch_goes_on_where_it_was(folder, cameras, stopping, overwrite):
    np.save("run.npy", seen(cameras[0]))
    if overwrite:
        cf.io.write_cube("cubes/run_0004.mat", cf.io.Cube(PAN[0]))
    with pytest.raises(KeyboardInterrupt):
        cf.reconstruct_files("run.npy", out="cubes", overwrite=overwrite, **OPTIONS)
    with pytest.raises(FileExistsError):  # other settings would mix two kinds of cubes
        cf.reconstruct_files("run.npy", out="cubes", **OPTIONS | {"iterations": 6})
    written = cf.reconstruct_files("run.npy", out="cubes", overwrite=overwrite, **OPTIONS)
    assert len(stopping) == 5 and written == sorted(Path("cubes").iterdir())
    np.testing.assert_allclose(cubes_in("cubes"), expected(seen(cameras[0]), cameras[0]), atol=1e-5)
    with pytest.raises(FileExistsError):
        cf.reconstruct_files("run.npy", out="cubes", **OPTIONS)


@pytest.mark.parametrize("changed", ["run.npy", "m1.npy"])
def test_cubes_of_inputs_that_have_changed_since_are_not_kept(cameras, stopping, changed):
    np.save("run.npy", seen(cameras[0]))
    with pytest.raises(KeyboardInterrupt):
        cf.reconstruct_files("run.npy", out="cubes", **OPTIONS)
    np.save(changed, np.load(changed)[::-1].astype(float))
    with pytest.raises(FileExistsError):
        cf.reconstruct_files("run.npy", out="cubes", **OPTIONS)


def test_a_stopped_evaluation_keeps_its_scores(cameras, stopping):
    cf.io.write_cube("scenes/c.mat", cf.io.Cube(PAN[2], WAVELENGTHS))
    options = {"mask": "m1.npy", "method": "gap-tv"}
    with pytest.raises(KeyboardInterrupt):
        cf.evaluate("scenes", out="scores.csv", **options)
    scores = cf.evaluate("scenes", out="scores.csv", **options)
    assert len(stopping) == 4 and scores == cf.evaluate("scenes", **options)


def test_torchrun_divides_both_commands(monkeypatch, cameras):
    np.save("run.npy", seen(cameras[0])[:3])
    lines = [f"reconstruct run.npy --mask m1.npy --out cubes {QUICK}", "evaluate scenes --mask m1.npy --method gap-tv"]
    Path("both.py").write_text(
        "import contextlib, os, sys, cassi_fast.cli, cassi_fast.training.processes as p, torch.distributed as d\n"
        "d.init_process_group('gloo')\n"  # one group serves both, since torchrun's store does not forget the first
        "d.init_process_group = d.destroy_process_group = lambda *a, **k: None\n"
        f"for line in {lines}:\n"
        "    with contextlib.suppress(SystemExit), open(f\"said{os.environ['RANK']}\", 'a') as sys.stdout:\n"
        "        cassi_fast.cli.main([*line.split(), '--device', 'cpu'])\n"
        "sys.stdout = sys.__stdout__\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(cf.__file__).parents[1]), prepend=os.pathsep)
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", "2", "both.py"]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    first, second = (Path(f"said{rank}").read_text() for rank in range(2))
    assert (first.count("wrote"), second.count("wrote")) == (1, 2)
    np.testing.assert_allclose(cubes_in("cubes"), expected(seen(cameras[0])[:3], cameras[0]), atol=1e-5)
    assert f"{cf.evaluate('scenes', mask='m1.npy', method='gap-tv').mean['PSNR']:.2f}" in first and "PSNR" not in second


@pytest.mark.parametrize(
    "line",
    [
        "reconstruct y.npy --mask m1.npy --offsets rig.mat --out rig.mat",
        "reconstruct y.npy --mask m1.npy --wavelengths rig.mat --out rig.mat",
        "reconstruct y.npy --mask m1.npy --step 2 --side rig.mat --out rig.mat",
        "reconstruct y.npy y.npy --mask m1.npy --mask m2.npy --step 2 --out m2.npy",
        "reconstruct y.npy --mask m1.npy --step 2 --dark darks --out darks/1.npy",
        "simulate scenes/a.mat --mask m1.npy --offsets rig.mat --out rig.mat",
        "simulate scenes/a.mat --mask m1.npy --resample rig.mat --out rig.mat",
        "evaluate scenes --mask m1.npy --wavelengths nm.csv --out nm.csv",
        "evaluate scenes --mask m1.npy --response rgb.csv --out rgb.csv",
    ],
)
def test_no_input_is_ever_replaced(refused, folder, cameras, line):
    (folder / "darks").mkdir()
    for name in ("y.npy", "darks/1.npy"):
        np.save(name, seen(cameras[0])[0])
    scipy.io.savemat("rig.mat", {"offsets": 2 * np.arange(6), "wavelengths": WAVELENGTHS, "rgb": np.ones((9, 9, 3))})
    np.savetxt("nm.csv", WAVELENGTHS)
    assert "is an input" in refused(f"{line} --overwrite")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--photons 1e30", "photons"),
        ("--photons 1e-46", "photons"),
        ("--peak 1e-45", "peak"),
        ("--read-noise 1e39", "noise"),
    ],
)
def test_simulate_writes_no_nonsense(refused, cameras, option, named):
    assert named in refused(f"simulate scenes/a.mat --mask m1.npy --out y.mat {option}")


def test_a_name_that_is_not_utf_8_is_one_more_input(run, folder, cameras):
    name = os.fsdecode(b"caf\xe9")
    (folder / "scenes/a.mat").rename(f"scenes/{name}.mat")
    run("simulate scenes --mask m1.npy --out y")
    assert "caf\\udce9.mat" in run(f"reconstruct y --mask m1.npy --out cubes {QUICK.replace('--no-picture', '')}").out
    run("evaluate cubes --truth scenes --out scores.json")
    assert list(json.loads(Path("scores.json").read_bytes())["scenes"]) == ["b", "caf\\udce9"]
    assert (folder / f"cubes/{name}.png").exists()


def test_a_mask_that_is_sheared_along_the_height_says_so(run, refused, cameras):
    camera = cf.CASSI(cameras[0].mask, 6, axis="height")
    np.save("sheared.npy", camera.sheared_mask()[0].permute(1, 2, 0).numpy())
    np.save("y.npy", seen(camera)[0])
    for line in ("reconstruct y.npy", "reconstruct y.npy --step 2", "simulate scenes/a.mat"):
        assert "set --axis height" in refused(f"{line} --mask sheared.npy --out out.mat")
    run("reconstruct y.npy --mask sheared.npy --axis height --out out.mat --components 3 --iterations 2 --no-picture")
    assert np.linalg.matrix_rank(read_cube("out.mat").data[:, read_cube("out.mat").data.min(0) > 0], tol=1e-3) == 3
