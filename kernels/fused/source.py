"""Writes a function's source. Each value is computed once, outside every loop that it does not depend on."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Term = str | int  # a variable's name, or a number that is known while writing


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)


class Source:
    """Names are given in order of first use, so equal work has equal text, whichever tensors it is done on.

    Attributes:
        parameters: the name of each argument that the function takes.
    """

    def __init__(self) -> None:
        self.parameters: dict[Any, str] = {}
        self._scopes = [_Scope()]
        self._depths: dict[Term, int] = {}

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    def parameter(self, argument: Hashable) -> str:
        return self.parameters.setdefault(argument, f"p{len(self.parameters)}")

    def add(self, statement: str) -> None:
        self._scopes[-1].lines.append(statement)

    def variable(self, initial: str | None = None) -> str:
        """A new name in the innermost scope, which statements may assign to."""
        name = f"v{len(self._depths)}"
        self._depths[name] = len(self._scopes)
        if initial is not None:
            self.add(f"{name} = {initial}")
        return name

    def let(self, template: str, *terms: Term) -> str:
        """The name of an expression's value. Every variable in it has to be among ``terms``."""
        expression = template.format(*terms)
        return self.once(expression, terms, lambda: self.variable(expression))

    def plus(self, *terms: Term) -> Term:
        """Added from the left, and numbers last, where they become part of an instruction's address."""
        names = [term for term in terms if isinstance(term, str)]
        constant = sum(term for term in terms if isinstance(term, int))
        ordered: list[Term] = [*names, constant] if constant or not names else [*names]
        return functools.reduce(lambda total, term: self.let("{} + {}", total, term), ordered)

    def times(self, term: Term, factor: Term) -> Term:
        if isinstance(term, int) and isinstance(factor, int):
            return term * factor
        if 0 in (term, factor):
            return 0
        return term if factor == 1 else factor if term == 1 else self.let("{} * {}", term, factor)

    def digits(self, number: Term, *counts: int) -> list[Term]:
        """``number`` in a mixed base, the fastest digit first."""
        found: list[Term] = []
        for position, count in enumerate(counts):
            below, above = math.prod(counts[:position]), math.prod(counts[position + 1 :])
            digit = 0 if count == 1 else number if below == 1 else self.let("{} // {}", number, below)
            found.append(digit if count == 1 or above == 1 else self.let("{} % {}", digit, count))
        return found

    def divided(self, number: Term, divisor: str) -> tuple[str, str]:
        """The quotient and the remainder. Without signs they take fewer instructions."""
        quotient = self.let("({}.to(tl.uint32) // {}.to(tl.uint32)).to(tl.int32)", number, divisor)
        return quotient, self.let("{} - {} * {}", number, quotient, divisor)

    def once(self, key: Hashable, uses: Iterable[Term], write: Callable[[], T]) -> T:
        """What ``write`` returns. It writes just inside the innermost scope of the variables in ``uses``."""
        depth = max((self._depths.get(term, 1) for term in uses), default=1)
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

    def loop(self, trips: Term, *, stages: int = 1) -> Iterator[Term]:
        """Iterate over this while writing a loop's body. With ``stages``, its loads are fetched ahead."""
        if trips == 1:
            yield 0
            return
        counter = self.variable()
        self._depths[counter] += 1
        with self.block(
            f"for {counter} in " + (f"tl.range({trips}, num_stages={stages})" if stages > 1 else f"range({trips})")
        ):
            yield counter
