import os

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image

from cassi_fast import plots
from cassi_fast.io import BENCHMARK_WAVELENGTHS
from cassi_fast.plots.points import distinct_points
from cassi_fast.workflows.still_life import reflectances


def chart(wavelengths):
    return reflectances(wavelengths).T.reshape(-1, 4, 6)


def texts(figure):
    return " | ".join(text.get_text() for text in figure.findobj(Text))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wavelengths", [np.arange(400, 701, 10), np.geomspace(730, 380, 60)])
def test_srgb_agrees_with_colour_science(wavelengths):
    ours = plots.srgb(chart(wavelengths), wavelengths, peak=1).reshape(24, 3)
    import colour

    patches = colour.SDS_COLOURCHECKERS["BabelColor Average"].values()
    xyz = np.array([colour.sd_to_XYZ(patch, illuminant=colour.SDS_ILLUMINANTS["D65"]) for patch in patches]) / 100
    np.testing.assert_allclose(ours, 255 * colour.XYZ_to_sRGB(xyz).clip(0, 1), atol=3)


@pytest.mark.parametrize("wavelengths", [BENCHMARK_WAVELENGTHS, None, np.linspace(900, 1700, 28)])
def test_a_flat_spectrum_is_grey(wavelengths):
    assert (plots.srgb(torch.full((28, 2, 2), 0.18), wavelengths, peak=1) == 118).all()


def test_the_exposure_follows_the_units():
    cube = chart(BENCHMARK_WAVELENGTHS)
    np.testing.assert_array_equal(
        plots.srgb(4096 * cube, BENCHMARK_WAVELENGTHS), plots.srgb(cube, BENCHMARK_WAVELENGTHS)
    )


def test_a_sheet_shows_the_spectra_asked_for():
    cube = chart(BENCHMARK_WAVELENGTHS)
    figure = plots.sheet(0.9 * cube, BENCHMARK_WAVELENGTHS, measurement=cube.sum(0), truth=cube, points=[(2, 1)])
    ours, truth = (line.get_ydata() for axes in figure.axes for line in axes.lines)
    np.testing.assert_array_equal([ours, truth], [0.9 * cube[:, 2, 1], cube[:, 2, 1]])
    assert all(label in texts(figure) for label in ("Measurement", "Truth, sRGB", "Error, 648 nm"))
    assert "false colour" not in texts(figure)


@pytest.mark.parametrize("wavelengths", [None, [900, 1000, 1100]])
def test_false_colour_says_so(rng, wavelengths):
    assert "false colour" in texts(plots.sheet(rng.random((3, 8, 8)), wavelengths))


def test_a_png_is_not_saved_under_another_suffix():
    with pytest.raises(ValueError, match=r"\.png"):
        plots.save(plots.sheet(np.ones((3, 8, 8))), "sheet.pdf")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cube", [np.zeros((1, 1, 1)), -np.ones((2, 3, 900))])
def test_odd_cubes_and_titles_are_drawn(cube):
    plots.save(plots.sheet(cube, truth=cube, measurement=cube[0], title=r"$\nothing$ 花"), "sheet.png")
    with Image.open("sheet.png") as picture:
        assert picture.width == 1200


def test_a_title_that_is_not_utf_8_is_drawn():
    plots.save(plots.sheet(np.ones((3, 8, 8)), title=os.fsdecode(b"caf\xe9")), "sheet.png")
    with Image.open("sheet.png") as picture:
        assert picture.text["Title"] == "caf?"


@pytest.mark.parametrize("side", [128, 660])
def test_spectra_are_taken_inside_materials_and_not_on_halos_or_borders(rng, side):
    labels, picture = np.zeros((64, 64), int), np.full((64, 64, 3), 0.01)
    materials = [(0.9, 0.9, 0.9), (0.7, 0.35, 0.25), (0.3, 0.55, 0.3), (0.2, 0.3, 0.6)]
    for label, (top, left) in enumerate([(8, 10), (8, 38), (36, 10), (36, 38)], 1):
        picture[top : top + 18, left : left + 14] = materials[label - 1]
        labels[top + 2 : top + 16, left + 2 : left + 12] = label
        fading = np.linspace(0.5, 0.05, 5)[:, None]
        picture[top : top + 18, left + 14 : left + 19] = fading * (0, 0.8, 1)  # purer than any of them
        picture[top : top + 18, left - 5 : left] = fading[::-1] * (1, 0.7, 0)
    picture[:, :2], picture[:, -2:] = (0, 0, 1), (1, 0, 0.6)
    place = np.arange(side) * 64 // side
    points = distinct_points(picture[np.ix_(place, place)] + rng.normal(0, 0.01, (side, side, 3)))
    assert sorted(labels[place[row], place[column]] for row, column in points) == [1, 2, 3, 4]
