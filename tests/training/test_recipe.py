import pytest

from cassi_fast.cli import main
from cassi_fast.training.recipe import read_recipe


def test_paths_are_relative_to_the_file_and_overrides_win(tmp_path):
    text = 'data = "cubes"\nepochs = 7\nseed = 3\n[model]\nstages = 5\nwidth = 16\n'
    (tmp_path / "r.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    recipe = read_recipe(tmp_path / "r.toml", seed=4, model={"stages": 2})
    assert (recipe.data, recipe.epochs, recipe.seed) == ((tmp_path.resolve() / "cubes",), 7, 4)
    assert recipe.model == {"stages": 2, "width": 16}


def test_a_saved_recipe_reads_back_the_same(tmp_path):
    recipe = read_recipe(
        data=['a "b"\\é🌈', "c"], start_from="w.pth", learning_rate=1e-5, model={"offsets": (0, 1.5), "shared": True}
    )
    (tmp_path / "r.toml").write_text(recipe.to_toml(), encoding="utf-8")
    assert read_recipe(tmp_path / "r.toml") == recipe


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("epoch = 3", "", "epoch: no such setting"),
        ("epochs = [", "", "to be a TOML file"),
        ("format_version = 2", "", "format_version 1, got 2"),
        ("", "--epochs 0", "epochs: input should be greater than 0"),
        ("", "--learning-rate nan", "learning_rate: input should be a finite number"),
        ("", "--crop 1,2,3", "crop:"),
        ("", "--synthetic 0.6 --recoloured 0.6", "add up to at most 1"),
        ("", "--model stages", "NAME=VALUE"),
        ("", "--model depth=3", "depth"),
        ("", "--model projection=magic", "projection to be one of"),
        ("", "--stages many", "stages"),
        ("", "--device abacus", "expected a device"),
        ("", "", "no such file"),
    ],
)
def test_bad_settings_end_in_one_line(tmp_path, capsys, text, flags, message):
    (tmp_path / "r.toml").write_text(f'data = "cubes"\n{text}')
    with pytest.raises(SystemExit, match="1"):
        main(["train", str(tmp_path / "r.toml"), "--out", str(tmp_path / "run"), *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_path_that_the_recipes_file_cannot_hold_is_refused_at_once():
    with pytest.raises(ValueError, match=r"data.*utf-8"):
        read_recipe(data=b"caf\xe9".decode(errors="surrogateescape"))
