"""Many inputs through one command: where their outputs go, and carrying on past a bad one."""

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich import get_console
from rich.progress import track

from cassi_fast.io.atomic import check_suffix
from cassi_fast.io.reading import Source, split_source
from cassi_fast.io.writing import SUFFIXES

Sources = Source | Iterable[Source]
Result = TypeVar("Result")
BAD_INPUT = (ValueError, OSError, MemoryError)
log = logging.getLogger("cassi_fast.workflows")


def _made_encodable(record: logging.LogRecord) -> bool:
    """A file's name need not be UTF-8, but a log file has to be."""
    record.msg, record.args = record.getMessage().encode(errors="backslashreplace").decode(), None
    return True


log.addFilter(_made_encodable)


class BatchError(ValueError):
    """Some of many inputs failed. ``results`` are those of the rest, and ``failures`` has each bad input's error."""

    def __init__(self, results: list[Any], failures: dict[Path, Exception]) -> None:
        names = ", ".join(source.name for source in list(failures)[:5]) + (", …" if len(failures) > 5 else "")
        super().__init__(f"{len(failures)} of {len(results) + len(failures)} inputs failed: {names}")
        self.results, self.failures = results, failures


class Fatal(ValueError):
    """A fault of the options, which would fail every input alike."""


def listed(sources: Sources, expand: Callable[[Source], list[Path]]) -> list[Path]:
    """One source or several, with ``expand`` finding the inputs in each."""
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    found = [path for source in given for path in expand(source)]
    if not found:
        raise ValueError("expected at least one input, got none")
    return found


def name_of(source: Source) -> str:
    path, variable = split_source(source)
    name = path.resolve().name if path.is_dir() else path.stem
    return name if variable is None else f"{name}_{re.sub('[/@]', '_', variable.lstrip('@'))}"


def _pairing_name(source: Source) -> str:
    """Without the variable, which partners need not share, but with the number in a stack."""
    path, variable = split_source(source)
    _, at, number = (variable or "").partition("@")
    return f"{name_of(path)}{at}{number}".lower()


def _is_a_stack(sources: Sequence[Path]) -> bool:
    whole = str(sources[0]).removesuffix("@1")
    return list(map(str, sources)) == [f"{whole}@{number + 1}" for number in range(len(sources))]


def partners(sources: Sequence[Path], given: Source, find: Callable[[Source], list[Path]], what: str) -> list[Path]:
    """For each source its namesake among what ``find`` gives, unless ``given`` is itself the one partner of all.

    The cubes of a stack have no names, so they pair off in order with as many others.
    """
    candidates = find(given)
    if candidates == [Path(given)]:
        return candidates * len(sources)
    if len(sources) == len(candidates) and (_is_a_stack(sources) or _is_a_stack(candidates)):
        return candidates
    by_name = defaultdict(list)
    for candidate in candidates:
        by_name[_pairing_name(candidate)].append(candidate)
    found = []
    for source in sources:
        if len(matches := by_name[name_of(source).lower()] or by_name[_pairing_name(source)]) != 1:
            raise ValueError(f"expected one {what} named {name_of(source)} in {given}, got {len(matches)}")
        found += matches
    return found


def output_paths(sources: Sequence[Path], out: Source, format: str, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    return named_outputs([*map(name_of, sources)], out, format, suffixes)


def named_outputs(names: Sequence[str], out: Source, format: str, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """``out`` itself if it names a file, or else a file of this ``format`` in that folder for each name."""
    path = Path(out)
    has_file_suffix = re.fullmatch(r"\.[a-z][a-z\d]*", path.suffix.lower())  # "run_0.5" is a folder
    if has_file_suffix and not path.is_dir() and not os.fspath(out).endswith(("/", os.sep)):
        if len(names) > 1:
            raise ValueError(f"expected a folder, such as {path.with_suffix('')}/, for {len(names)} inputs, got {out}")
        outputs = [path]
    else:
        outputs = [path / f"{name}.{'hdr' if format == 'envi' else format}" for name in names]
    check_suffix(outputs[0], suffixes)
    return outputs


class Outcomes:
    """The results and failures of the ``sources``, by index. Among several, a bad one is logged and the rest go on."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self._sources = sources
        self.results: dict[int, Any] = {}
        self.failures: dict[int, Exception] = {}

    def attempt(self, index: int, work: Callable[[], Any]) -> None:
        try:
            self.results[index] = work()
        except BAD_INPUT as error:
            if isinstance(error, Fatal) or len(self._sources) == 1:
                raise
            source = self._sources[index]
            self.failures[index] = error.with_traceback(None)  # the traceback would keep the input's arrays
            log.error("%s", error if str(split_source(source)[0]) in str(error) else f"{source}: {error}")

    def collected(self) -> list[Any]:
        """The results in order. Raises `BatchError` if any are missing."""
        results = [self.results[index] for index in sorted(self.results.keys() - self.failures.keys())]
        if self.failures:
            raise BatchError(results, {self._sources[index]: self.failures[index] for index in sorted(self.failures)})
        return results


def shown(indices: Sequence[int], *, hidden: bool = False) -> Iterable[int]:
    """With a progress bar, if there are several and a terminal to draw it on."""
    is_watched = len(indices) > 1 and log.isEnabledFor(logging.INFO) and get_console().is_terminal
    return track(indices, "", transient=True, disable=hidden or not is_watched)


def for_each(sources: Sequence[Path], work: Callable[[int], Result]) -> list[Result]:
    """``work`` on each source's index. Among several, a bad one is logged, and raises once the rest are done."""
    outcomes = Outcomes(sources)
    for index in shown(range(len(sources))):
        outcomes.attempt(index, functools.partial(work, index))
    return outcomes.collected()
