"""What the tasks of one program share: its plan, and the place of each value that is in memory."""

from collections import defaultdict

import torch

from .arguments import Given, Layout, Scratch
from .lowering import Lowered
from .plan import Plan
from .tiles import Home
from .tiling import HELD, Tiling, round_up
from .values import Op, Value


class Context:
    """``layouts`` are those of the ``operands`` and then the results. ``dtype`` is that of scratch images."""

    def __init__(
        self,
        program: Lowered,
        operands: int,
        layouts: tuple[Layout | None, ...],
        dtype: torch.dtype,
        precision: str,
        tiling: Tiling,
    ) -> None:
        self.layouts, self.dtype, self.precision, self.tiling = layouts, dtype, precision, tiling
        scattered = frozenset(number for number, layout in enumerate(layouts) if layout and layout.pitch is None)
        self.plan = plan = Plan(program, scattered)
        self._readers: dict[Value, set[Value]] = defaultdict(set)
        for turn, tasks in enumerate(plan.launches):
            for value in plan.computed([root for roots in tasks for root in roots], turn):
                for source in value.inputs:
                    if plan.is_read(source, turn):
                        self._readers[source].add(value)

        # A value is read back from the first of its homes.
        self.homes: dict[Value, list[Home]] = {}
        for value in plan.turns:
            homes = [self._given(operands + number, part) for number, part in program.places.get(value, ())]
            is_readable = homes and homes[0].layout.pitch is not None and homes[0].part.step == 1
            self.homes[value] = homes if is_readable or not self._readers[value] else [self._scratch(value), *homes]

    def _given(self, number: int, part: range) -> Home:
        layout = self.layouts[number]
        assert layout is not None
        return Home(Given(number), layout, part)

    def _scratch(self, value: Value) -> Home:
        """Padded to whole vectors and, where it is read in chunks, to whole sectors of the cache."""
        pitch = round_up(value.channels, 1 if value.channels == 1 else 4 if value.channels <= HELD else 8)
        layout = Layout(torch.float32 if pitch == 1 else self.dtype, pitch)
        return Home(Scratch(value, layout), layout, range(pitch))

    def home(self, value: Value, turn: int) -> Home | None:
        """Where that launch finds it, if it does not have to compute it."""
        if self.plan.is_read(value, turn):
            return self.homes[value][0]
        if value.op is Op.VIEW:
            whole, part = self.homes[value.inputs[0]][0], value.part
            return whole._replace(part=whole.part[part.start : part.stop : part.step])
        return self._given(value.operand, value.part) if value.op is Op.LOAD else None

    def is_narrowed(self, value: Value, home: Home) -> bool:
        """Whether the tensor cores can take it as it lies there. What only they read is rounded when it is stored."""
        if self.precision != "tf32":
            return home.layout.dtype is self.dtype
        only_products = all(reader.op in (Op.PRODUCT, Op.PRODUCT_SUM) for reader in self._readers[value])
        return only_products and isinstance(home.tensor, Scratch)
