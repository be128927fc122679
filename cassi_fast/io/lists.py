"""Lists of numbers, such as wavelengths and offsets."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from itertools import dropwhile

import numpy as np

from .reading import OPENERS, WAVELENGTH_NAMES, Source, choose, opened, split_source


class FromFile(tuple[float, ...]):
    """Numbers that remember their file, so that `check_outputs` can keep it from being replaced."""

    source: Source


def from_file(numbers: Sequence[float], source: Source) -> FromFile:
    listed = FromFile(numbers)
    listed.source = source
    return listed


def parse_numbers(text: str) -> tuple[float, ...]:
    """One row or one column of numbers, perhaps under a heading. Tables, gaps and decimal commas are refused."""
    lines = enumerate(re.split(r"\r*\n|\r", text.rstrip('\r\n\t ,;"]')), 1)
    cells = [(number, line.replace('"', "").strip("[],; \t")) for number, line in lines if not line.startswith("# ")]
    cells = list(dropwhile(lambda cell: not cell[1], cells)) or [(1, "")]
    if len(cells) > 1 and cells[0][1][0].isalpha() and cells[0][1].lower() not in ("nan", "inf"):
        del cells[0]
    if len(cells) == 1:
        number, row = cells[0]
        cells = [(number, cell) for cell in re.split("," if "," in row else r"[;\s]+", row)]
    return tuple(_number(cell, number) for number, cell in cells)


def _number(cell: str, line: int) -> float:
    try:
        return float(cell)
    except ValueError:
        found = repr(cell[:40]) if cell else "nothing"
        raise ValueError(
            f"expected one row or column of numbers with decimal points, got {found} in line {line}"
        ) from None


def read_numbers(source: Source, *, names: Sequence[str] = WAVELENGTH_NAMES) -> tuple[float, ...]:
    """The numbers in a UTF-8 text file, or the vector in a file of arrays, preferring variables with these names."""
    path, _ = split_source(source)
    if path.suffix.lower() in OPENERS or not path.is_file():
        with opened(source) as (contents, variable):
            name = choose(contents, variable, names, [1], "a list of numbers")
            return from_file(contents[name].load().ravel().astype(float).tolist(), source)
    try:
        return from_file(parse_numbers(path.read_bytes().decode("utf-8-sig")), source)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_table(source: Source) -> np.ndarray:
    """A list or a table of numbers. In a text file, lines of words may stand above and below it."""
    path, _ = split_source(source)
    if path.suffix.lower() in OPENERS or not path.is_file():
        with opened(source) as (contents, variable):
            return contents[choose(contents, variable, (), [1, 2], "a table")].load().squeeze().astype(float)
    data = path.read_bytes()
    text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", "replace")
    lines = list(enumerate(re.split(r"\r*\n|\r", text), 1))
    # A row that starts with a number is no heading, whatever else it holds.
    row = r'[-+.,;"\s\d]*\d[-+.,;"\s\deE]*|\s*"?\d[-+.\deE]*"?[,;\t].*'
    numeric = [number for number, line in lines if re.fullmatch(row, line)]
    if not numeric:
        raise ValueError(f"{path}: expected rows of numbers, got none")
    rows: list[tuple[float, ...]] = []
    for number, line in lines[numeric[0] - 1 : numeric[-1]]:
        if not line.strip(',;" \t'):
            continue
        try:
            rows.append(parse_numbers(line))
        except ValueError:
            raise ValueError(
                f"{path}: expected numbers with decimal points in line {number}, got {line[:40]!r}"
            ) from None
        if len(rows[-1]) != len(rows[0]):
            raise ValueError(f"{path}: expected {len(rows[0])} numbers in line {number} too, got {len(rows[-1])}")
    return np.array(rows).squeeze()
