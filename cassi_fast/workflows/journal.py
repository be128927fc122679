"""What a batch has done so far, kept beside its outputs until it has finished."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cassi_fast.io.reading import files_of

FORMAT_VERSION = 1


def fingerprint(values: Any, files: Iterable[Any]) -> str | None:
    """Changes with the ``values`` and with the ``files``. None if a value, such as a model, cannot be compared."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike | slice | range):
            return str(value)
        if isinstance(value, np.ndarray):
            return value.tolist()
        raise TypeError

    sources = [source for source in files if isinstance(source, str | os.PathLike)]
    found = [(file, file.stat()) for source in sources for file in files_of(source) if file.exists()]
    states = [(file.resolve(), status.st_size, status.st_mtime_ns) for file, status in found]
    try:
        text = json.dumps([FORMAT_VERSION, values, states], default=plain, sort_keys=True)
    except TypeError:
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Journal:
    """Each process appends to a file of its own: an item's key when its outputs are begun, and then its result."""

    def __init__(self, folder: Path, batch: str, rank: int) -> None:
        self._folder, self._pattern = folder, f".cassi-fast-{batch}-*.jsonl"
        self._own = folder / self._pattern.replace("*", str(rank))
        self.begun: set[str] = set()
        self.results: dict[str, Any] = {}
        for file in folder.glob(self._pattern):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line that was broken off
                    key, *result = json.loads(line)
                    self.begun.add(key)
                    self.results.update(zip([key], result, strict=False))

    def note(self, key: str, *result: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._own.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps([key, *result], default=os.fspath))

    def remove(self) -> None:
        for file in self._folder.glob(self._pattern):
            file.unlink(missing_ok=True)
