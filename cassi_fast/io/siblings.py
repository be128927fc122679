"""The files beside another, found without listing a large folder for each one in it."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

_listed: dict[Path, dict[str, list[str]]] = {}  # the last folder's names, by their stems in lower case


def beside(file: Path, stem: str, suffix: str) -> Path | None:
    """The file of this name in the same folder, with its suffix in either case."""
    spellings = dict.fromkeys((suffix, suffix.upper()))
    return next(filter(Path.is_file, (file.parent / (stem + spelling) for spelling in spellings)), None)


def namesakes(file: Path, stem: str, wanted: Callable[[Path], bool]) -> list[Path]:
    """The ``wanted`` files of this stem, in any case. The folder is listed again only if none is known."""

    def found(names: dict[str, list[str]]) -> list[Path]:
        files = (file.parent / name for name in sorted(names.get(stem.lower(), ())))
        return [path for path in files if path.is_file() and wanted(path)]

    folder = file.absolute().parent
    if known := found(_listed.get(folder, {})):
        return known
    names = defaultdict(list)
    for entry in folder.iterdir():
        for key in {entry.stem.lower(), entry.name.lower()}:
            names[key].append(entry.name)
    _listed.clear()
    _listed[folder] = names
    return found(names)
