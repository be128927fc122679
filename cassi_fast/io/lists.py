"""Lists of numbers, such as wavelengths and offsets."""

import re

from .reading import OPENERS, WAVELENGTH_NAMES, Source, choose, opened, split_source


def parse_numbers(text: str) -> tuple[float, ...]:
    """One row or one column of numbers, perhaps under a heading. Tables and decimal commas are refused."""
    lines = [line.replace('"', "").strip("[],; \t") for line in text.splitlines() if not line.startswith("# ")]
    lines = "\n".join(lines).strip().splitlines()
    if len(lines) > 1 and lines[0][0].isalpha() and lines[0].lower() not in ("nan", "inf"):
        del lines[0]
    cells = lines if len(lines) != 1 else re.split("," if "," in lines[0] else r"[;\s]+", lines[0])
    try:
        return tuple(map(float, cells or [""]))
    except ValueError as error:
        raise ValueError(f"expected one row or column of numbers with decimal points ({str(error)[:70]})") from None


def read_numbers(source: Source) -> tuple[float, ...]:
    """The numbers in a UTF-8 text file, or the vector in a file of arrays."""
    path, _ = split_source(source)
    if path.suffix.lower() in OPENERS or not path.is_file():
        with opened(source) as (contents, variable):
            name = choose(contents, variable, WAVELENGTH_NAMES, [1], "a list of numbers")
            return tuple(contents[name].load().ravel().astype(float).tolist())
    try:
        return parse_numbers(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
