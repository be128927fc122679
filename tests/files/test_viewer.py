"""The viewer, used with a pointer and keys in a real browser, and compared with NumPy."""

import csv
import html
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import cassi_fast as cf
from cassi_fast.io import Cube, write_cube
from tests.browser import CHROMIUM, NEXT_FRAME, chromium

WAVELENGTHS = (450.0, 490.0, 530.5, 570.0, 610.0, 650.0)
PIXELS = "(canvas) => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"


@pytest.fixture(scope="module")
def shared_tab():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 1000, "height": 640})


class Viewer:
    def __init__(self, tab, frame):
        self.tab, self.frame = tab, frame
        self.settle()

    def settle(self):
        self.frame.evaluate(NEXT_FRAME)

    def at(self, row, column, panel=0):
        """Where the middle of a pixel is on the screen."""
        self.settle()
        canvas = self.frame.locator("canvas").nth(panel)
        box, width = canvas.bounding_box(), int(canvas.get_attribute("width"))
        size = box["width"] / width
        return box["x"] + (column + 0.5) * size, box["y"] + (row + 0.5) * size

    def drag(self, start, end):
        self.tab.mouse.move(*start)
        self.tab.mouse.down()
        self.tab.mouse.move(*end, steps=2)
        self.tab.mouse.up()

    def texts(self, selector):
        self.settle()
        return self.frame.locator(selector).all_text_contents()

    def picture(self, panel=0):
        self.settle()
        canvas = self.frame.locator("canvas").nth(panel)
        return np.reshape(canvas.evaluate(PIXELS), (-1, int(canvas.get_attribute("width")), 4))[..., :3]

    def exported(self):
        with self.tab.expect_download() as download:
            self.frame.click("#export")
        titles, *rows = csv.reader(Path(download.value.path()).read_text("utf-8-sig").splitlines())
        return dict(zip(titles, np.array(rows, float).T, strict=True))


@pytest.fixture
def show(shared_tab, folder):
    """Opens a page, which may neither fail nor ask for any other file."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "getImageData" in message.text or faults.append(message.text),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }
    for event, listener in listeners.items():
        shared_tab.on(event, listener)

    def show(page):
        (folder / "shown.html").write_text(getattr(page, "html", page), "utf-8")
        shared_tab.goto((folder / "shown.html").as_uri())
        return Viewer(shared_tab, shared_tab.frames[-1])

    yield show
    for event, listener in listeners.items():
        shared_tab.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def cube(rng):
    return rng.random((6, 20, 30), "f4") - np.float32(0.1)


def test_the_pictures_are_the_cubes_colours_and_bands(show, cube):
    viewer = show(cf.view(cube, wavelengths=WAVELENGTHS))
    np.testing.assert_allclose(viewer.picture(), cf.plots.srgb(cube, WAVELENGTHS), atol=1)
    viewer.frame.fill("#band", "2")
    assert viewer.texts("#band-name") == ["530.5 nm"]
    level = np.percentile(cube, 99.5)
    np.testing.assert_allclose(viewer.picture(), cf.plots.srgb(cube[2:3], peak=level), atol=1)
    viewer.tab.keyboard.press("]")
    viewer.frame.fill("#brightness", "1")
    np.testing.assert_allclose(viewer.picture(), cf.plots.srgb(cube[3:4], peak=level / 2), atol=1)


def test_the_spectrum_follows_the_pointer_through_zoom_and_pan(show, cube):
    viewer = show(cf.view(cube, wavelengths=WAVELENGTHS, points=[]))
    mouse, before = viewer.tab.mouse, viewer.at(8, 21)
    mouse.move(*before)
    mouse.wheel(0, -300)
    viewer.frame.wait_for_function("() => camera.zoom > 1")
    assert viewer.at(8, 21) == pytest.approx(before, abs=1.5)
    viewer.drag(before, (before[0] - 60, before[1] + 30))
    assert viewer.at(8, 21) == pytest.approx((before[0] - 60, before[1] + 30), abs=1.5)

    mouse.move(*viewer.at(7, 19))
    assert viewer.texts("#place") == ["Row 7, column 19"] and not viewer.texts("tbody tr")
    x, y = np.reshape(re.split("[ ,]", viewer.frame.get_attribute(".spectrum", "points")), (-1, 2)).astype(float).T
    assert np.corrcoef(x, WAVELENGTHS)[0, 1] > 0.9999 and np.corrcoef(y, cube[:, 7, 19])[0, 1] < -0.9999
    for key in ("ArrowDown", "ArrowLeft", "Enter"):
        viewer.tab.keyboard.press(key)
    assert viewer.texts("tbody td")[1] == "8, 18"


@pytest.mark.parametrize("kind", ["fractions", "counts", "a glint"])
def test_points_and_regions_are_exported(show, cube, kind):
    if kind == "counts":
        cube = (cube * 60000).astype("i4")
    if kind == "a glint":
        cube[:, 0, 0] = 1000
    viewer = show(cf.view(cube, wavelengths=WAVELENGTHS, points=[(1, 1)]))
    viewer.tab.mouse.click(*viewer.at(19, 4))
    viewer.tab.keyboard.down("Shift")
    viewer.drag(viewer.at(9, 27), viewer.at(3, 31))  # backwards, and past the edge
    viewer.tab.keyboard.up("Shift")
    viewer.frame.get_by_label("Remove 1").click()
    region = cube[:, 3:10, 27:].astype(float)
    expected = {
        "band": range(6),
        "wavelength (nm)": WAVELENGTHS,
        "point 2 at (19, 4) in cube": cube[:, 19, 4],
        "mean 3 at (3:10, 27:30) in cube": region.mean((1, 2)),
        "deviation 3 at (3:10, 27:30) in cube": region.std((1, 2)),
    }
    columns = viewer.exported()
    assert list(columns) == list(expected)
    for title, values in expected.items():
        error = {"fractions": 3e-5, "a glint": 5e-4, "counts": 0 if "point" in title else 0.05}[kind]
        np.testing.assert_allclose(columns[title], values, rtol=0, atol=error, err_msg=title)


def test_the_command_puts_a_second_cube_the_truth_and_the_residual_beside_it(show, run, rng, folder):
    truth = rng.integers(0, 65536, (6, 20, 30), np.uint16)
    estimate, mask = (truth / 65535 + rng.normal(0, 0.02, truth.shape)).astype("f4"), rng.random((20, 30), "f4")
    frame = np.zeros((20, 35), "f4")
    missed = frame.copy()
    for band in range(6):
        frame[:, band : band + 30] += mask * truth[band] / 65535
        missed[:, band : band + 30] += mask * (truth[band] / 65535 - estimate[band])
    write_cube("scene.mat", Cube(truth, WAVELENGTHS))
    for name, values in {"ours": estimate, "theirs": 0.5 * estimate}.items():
        write_cube(f"{name}.npy", Cube(values))
    np.savez("rig.npz", mask=mask, meas=frame)
    run("view ours.npy theirs.npy --truth scene.mat --measurement rig.npz --mask rig.npz --points 4,5")

    viewer = show((folder / "ours.html").read_text("utf-8"))
    scene = "scene (truth) ÷ 65535"
    names = ["ours", "theirs", scene, f"ours − {scene}", f"theirs − {scene}", "Residual of the frame"]
    assert viewer.texts(".name") == names
    ours, true = estimate[:, 4, 5], truth[:, 4, 5] / 65535
    viewer.tab.mouse.move(*viewer.at(4, 5, panel=2))
    assert float(viewer.texts(".reading")[3]) == pytest.approx(np.sqrt(np.mean((ours - true) ** 2)), abs=1e-4)
    angle = np.degrees(np.arccos(ours @ true / np.linalg.norm(ours) / np.linalg.norm(true)))
    assert viewer.texts("tbody td")[3] == f"{angle:.1f}°"
    viewer.tab.keyboard.press("c")
    expected = [ours[3], ours[3] / 2, true[3], ours[3] - true[3], ours[3] / 2 - true[3]]
    assert list(map(float, viewer.texts(".reading")[:5])) == pytest.approx(expected, rel=5e-4, abs=1e-4)  # 4 digits
    viewer.tab.mouse.move(*viewer.at(11, 33, panel=5))
    assert float(viewer.texts(".reading")[5]) == pytest.approx(missed[11, 33], abs=1e-4)
    np.testing.assert_allclose(viewer.exported()[f"point 1 at (4, 5) in {scene}"], true, atol=2e-5)


def test_names_stay_text_in_a_notebook_and_in_its_export(show, cube, folder):
    name = "=1+1;=2 <script>console.log(1)<!-- <img src=x onerror=\"console.log('a')\"> $style &amp; 花"
    write_cube(f"{name}.npy", Cube(cube))
    (folder / f"{name}.npy").rename(odd := os.fsdecode(f"{name}".encode() + b"\xe9.npy"))
    pages = cf.view(torch.ones(1, 3, 4, 5)), cf.view(odd, points=[(2, 3)])
    viewer = show("<!DOCTYPE html><meta charset=utf-8>" + "".join(page._repr_html_() for page in pages))
    viewer.frame.locator("#export").scroll_into_view_if_needed()
    assert viewer.texts(".name") == [f"{name}?"] and not viewer.texts("img")
    assert list(viewer.exported()) == ["band", f"point 1 at (2, 3) in {name}?".replace("=1+1;=", "'=1+1;'=")]
    assert html.unescape(pages[1]._repr_html_()).count("</script>") == 6 + 2


@pytest.mark.parametrize("values", [np.zeros((1, 1, 1)), -np.ones((2, 1, 700)), np.full((300, 3, 2), 1.5e-9)])
def test_odd_cubes_are_shown(show, values):
    viewer = show(cf.view(values, truth=values))
    viewer.frame.click("#normalise")
    assert viewer.texts("tbody tr") and "NaN" not in viewer.frame.inner_html("main")


def test_a_truth_in_unknown_units_is_matched_and_says_so(cube):
    assert r'"truth \u00f7 3000"' in cf.view(cube, truth=3000 * cube).html
    assert '"name": "second"' in cf.view(cube, 3 * cube).html


def test_a_truth_is_cropped_and_resampled_to_its_reconstruction(rng):
    truth = Cube(rng.random((7, 30, 40)), range(400, 701, 50))
    estimate = truth.resampled(WAVELENGTHS).cropped(np.s_[5:25, 10:])
    assert cf.view(estimate, truth=truth, crop=np.s_[5:25, 10:]) == cf.view(estimate, truth=estimate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("small.npy", "second cube of 6 × 20 × 30"),
        ("--out cube.npy --overwrite", ".html"),
        ("--out old.html", "--overwrite"),
        ("--mask cube.npy", "--measurement"),
        ("--measurement cube.npy", "--mask or --camera"),
        ("--points 20,0", "within 20 rows"),
    ],
)
def test_bad_input_to_the_command(refused, cube, folder, options, message):
    write_cube("cube.npy", Cube(cube))
    write_cube("small.npy", Cube(cube[:, :10]))
    (folder / "old.html").write_text("old")
    assert message in refused(f"view cube.npy {options}")


def test_what_no_page_can_hold_is_refused():
    with pytest.raises(ValueError, match=r"200 million.*--crop"):
        cf.view(Cube(np.broadcast_to(np.uint8(1), (31, 2704, 3376))))
    with pytest.raises(ValueError, match="finite"):
        cf.view(np.full((3, 4, 5), np.nan))
