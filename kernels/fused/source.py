"""Writes a kernel's source. Each value is computed once, outside every loop that it does not depend on."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Term = str | int  # an expression, or a number that is known while writing

_VARIABLE = re.compile(r"\bv\d+\b")


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class Source:
    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._depths: dict[str, int] = {}
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    def add(self, statement: str) -> None:
        self._scopes[-1].lines.append(statement)

    def variable(self, initial: str | None = None) -> str:
        """A new name in the innermost scope, which statements may assign to."""
        name = f"v{next(self._numbers)}"
        self._depths[name] = len(self._scopes)
        if initial is not None:
            self.add(f"{name} = {initial}")
        return name

    def let(self, expression: str) -> str:
        """The name of ``expression``'s value."""
        return self.once(expression, expression, lambda: self.variable(expression))

    def once(self, key: Hashable, uses: str, write: Callable[[], T]) -> T:
        """What ``write`` returns. It writes just inside the innermost scope of the variables named in ``uses``."""
        depth = max((self._depths[name] for name in _VARIABLE.findall(uses)), default=1)
        known = self._scopes[depth - 1].known
        if key not in known:
            inner = self._scopes[depth:]
            del self._scopes[depth:]
            known[key] = write()
            self._scopes += inner
        return known[key]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [f"{header}:", *(f"    {line}" for line in body)]

    def loop(self, stop: Term, step: int = 1, *, start: Term = 0, unrolled: bool = False) -> Iterator[Term]:
        """Iterate over this while writing a loop's body."""
        if isinstance(start, int) and isinstance(stop, int) and (unrolled or stop - start <= step):
            yield from range(start, stop, step)
            return
        counter = self.variable()
        self._depths[counter] += 1
        with self.block(f"for {counter} in range({start}, {stop}, {step})"):
            yield counter


def plus(*terms: Term) -> Term:
    constant = sum(term for term in terms if isinstance(term, int))
    names = [term for term in terms if isinstance(term, str)]
    if len(names) + bool(constant) > 1:
        return f"({' + '.join(names + [str(constant)] * bool(constant))})"
    return names[0] if names else constant


def times(term: Term, factor: Term) -> Term:
    if isinstance(term, int) and isinstance(factor, int):
        return term * factor
    if 0 in (term, factor):
        return 0
    return term if factor == 1 else factor if term == 1 else f"({term} * {factor})"
