"""A run's folder: its recipe, its results, and the state that it resumes from."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from cassi_fast.io import atomic_write
from cassi_fast.models import checkpoints
from cassi_fast.training.migration import from_version_1
from cassi_fast.training.recipe import ADJUSTABLE, Recipe, read_recipe

FORMAT_VERSION = 2


class Run:
    """Refuses a folder that holds a run of another recipe, or other weights, so that nothing in it is lost."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.folder, self.recipe = folder, recipe
        self.recipe_file, self.state_file = folder / "recipe.toml", folder / "state.pt"
        self.scenes = folder / ".scenes"
        if self.state_file.exists():
            earlier = read_recipe(self.recipe_file)
            for name in sorted(Recipe.model_fields.keys() - ADJUSTABLE):
                if (before := getattr(earlier, name)) != (now := getattr(recipe, name)):
                    raise ValueError(
                        f"{folder} holds a run with {name} = {before}, got {now}; resume it with "
                        f"`cassi-fast train {self.recipe_file} --out {folder}`, or choose another --out"
                    )
        else:
            for file in (self.result(1), self.result(2), self.recipe_file):
                if file.exists() and (file != self.recipe_file or read_recipe(file) != recipe):
                    raise FileExistsError(f"{file} exists, but there is no run to resume; choose another --out")

    @contextmanager
    def claimed(self, writing: bool) -> Iterator[None]:
        """Keeps a second run out of the folder. The system lifts the lock when the process ends in any way."""
        lock = FileLock(self.folder / ".lock", blocking=False)
        try:
            if writing:
                lock.acquire()
        except Timeout:
            raise OSError(f"another run is training in {self.folder}; stop it, or choose another --out") from None
        try:
            yield
        finally:
            lock.release()

    def result(self, phase: int) -> Path:
        return self.folder / ("phase1.safetensors" if phase == 1 else "model.safetensors")

    def state(self) -> dict[str, Any] | None:
        if not self.state_file.exists():
            return None
        try:
            state = checkpoints.read_pickle(self.state_file)
            version = state.get("format_version") if isinstance(state, dict) else None
            if version == 1:
                return from_version_1(state)
            if version != FORMAT_VERSION:
                raise ValueError(f"expected format version {FORMAT_VERSION} or older, got {version}; update cassi_fast")
        except ValueError as error:
            raise ValueError(f"{self.state_file}: {error}") from error
        return state

    def check_resumable(self, state: dict[str, Any], inputs: dict[str, str], phase: int | None) -> None:
        """Refuses what would silently make another run of this one, or be ignored."""
        epochs = read_recipe(self.recipe_file).first_phase_epochs
        if phase == 2 and epochs != self.recipe.first_phase_epochs:
            raise ValueError(
                f"{self.folder} has left phase 1 behind, so first_phase_epochs has to stay {epochs}, got "
                f"{self.recipe.first_phase_epochs}; to go back, train in another --out, with --start-from "
                f"{self.result(1)} if there is one"
            )
        before = state.get("inputs", inputs)  # releases before 0.4 did not record them
        if changed := sorted(dict(before.items() ^ inputs.items())):
            name = changed[0]
            change = "is gone" if name not in inputs else "gives other values" if name in before else "is new"
            raise ValueError(
                f"expected the cubes, masks and peak that {self.folder} has trained on, but {name} {change}; undo "
                f"that, or go on in another --out with --start-from {self.result(phase or 2)}"
            )

    def save_state(self, state: dict[str, Any]) -> None:
        contents = io.BytesIO()  # torch.save would report a full disk as a RuntimeError about its zip writer
        torch.save({"format_version": FORMAT_VERSION, **state}, contents)
        with atomic_write(self.state_file) as partial:  # together, or a full disk would leave a recipe without a run
            partial.write_bytes(contents.getbuffer())
            if not self.recipe_file.exists() or read_recipe(self.recipe_file) != self.recipe:
                partial.with_name(self.recipe_file.name).write_text(self.recipe.to_toml(), encoding="utf-8")

    def tidy(self) -> None:
        """Removes the converted cubes, and whatever a killed process left half written."""
        for folder in (self.scenes, *self.folder.glob(".partial-*")):
            shutil.rmtree(folder, ignore_errors=True)
