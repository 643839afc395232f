"""The part of an epilogue that is compiled into a kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

from ....core.epilogue import DTYPE_BYTES, STORE_BYTES, Input, Step
from ....core.problem import ALIGNMENT_BYTES, Problem
from ....system.files import digest
from ... import operands
from ...structs import INT
from ..combined import Combination
from ..experts import MEMBERS, Form
from . import statistics
from .expressions import statements
from .heads import HeadForm, flattened, is_paired, read_across, summands

SUFFIX = r"(?:_grouped|_picked|_joined)?(?:_summed)?_(?:fused|gated)_[0-9a-f]{8}"
"""Matches ``Program.suffix``."""

_MAX_STAGED_BYTES = 8  # per element; further matrices are read element by element


class Scaling(NamedTuple):
    """What a kernel must know of ``Problem.groups``, with the dtypes of scales and shifts."""

    size: int
    scale: str
    shift: str | None
    has_zero_points: bool
    packing: int


@dataclass(frozen=True)
class Program:
    """All of an epilogue that is compiled in. Sizes and strides arrive with each launch."""

    steps: tuple[str, ...]
    products: int
    readers: tuple[tuple[str, str], ...]
    """For each side input, its class in sides.cuh and its dtype."""
    stores: tuple[tuple[str, int], ...]
    scaling: Scaling | None = None
    experts: Form | None = None
    combination: Combination | None = None
    heads: HeadForm | None = None
    others: tuple[Program, ...] | None = None
    """Those of a joined problem's further parts, unless all parts have this one."""
    row_stores: tuple[tuple[str, int], ...] | None = None

    @classmethod
    def of(cls, problem: Problem) -> Program:
        combination = Combination.of(problem)
        first, *others = (cls._of_part(part, combination) for part in problem.parts)
        return _shared(first if {*others} <= {first} else replace(first, others=(*others,)))

    @classmethod
    def _of_part(cls, problem: Problem, combination: Combination | None) -> Program:
        epilogue = problem.full_epilogue
        readers, staged_bytes = [], 0
        for place, side in enumerate(epilogue.sides):
            kind = _reader(place, side, problem)
            staged_bytes += DTYPE_BYTES[side.dtype] * (kind == "Staged")
            is_too_many = kind == "Staged" and staged_bytes > _MAX_STAGED_BYTES
            readers.append(("Strided" if is_too_many else kind, side.dtype))
        scaling = None
        if (x := problem.groups) and problem.is_quantised:
            shift = x.shifts[0].dtype if x.shifts else None
            scaling = Scaling(x.size, x.scales[0].dtype, shift, x.has_zero_points, x.packing)
        heads = HeadForm(epilogue.heads.size, epilogue.side_widths) if epilogue.heads else None
        work = epilogue.steps, epilogue.products, (*readers,), (*epilogue.stores,)
        forms = scaling, Form.of(problem), combination, heads
        return cls(*work, *forms, row_stores=(*epilogue.row_stores,) or None)

    @functools.cached_property
    def parts(self) -> tuple[Program, ...]:
        """Each part's, or just one if they are the same."""
        return (replace(self, others=None), *self.others) if self.others else (self,)

    @property
    def column_multiple(self) -> int:
        """Of a tile's width, so that it holds whole heads."""
        return max(part.heads.size if part.heads else 1 for part in self.parts)

    @property
    def side_widths(self) -> tuple[int, ...]:
        return self.heads.widths if self.heads else (0,) * len(self.readers)

    @property
    def members(self) -> dict[str, Any]:
        """Those that it adds to a kernel's argument."""
        return {
            **(MEMBERS if self.experts else {}),
            **(self.combination.members if self.combination else {}),
            **({"copies": INT} if any(part.heads for part in self.parts) else {}),
            **(statistics.MEMBERS if self.row_stores else {}),
        }

    def wrapped(self, config: str) -> str:
        """The C++ type ``config``, extended for any experts, joined parts, terms or heads."""
        if self.heads:
            ops = {Step.parse(step).op for step in self.steps}
            flags = (str(op in ops).lower() for op in ("partner", "head_sum"))
            config = f"WithHeads<{config}, {self.heads.size}, {', '.join(flags)}>"
        form = self.experts or self.combination
        return form.wrapped(config) if form else config

    @functools.cached_property
    def suffix(self) -> str:
        fields = tuple(field for field in astuple(self) if field is not None)
        routing = self.experts.routing if self.experts else ""
        first = {"": "", "picked": "_picked"}.get(routing, "_grouped")
        first += self.combination.label if self.combination else ""
        return f"{first}_{'gated' if self.products == 2 else 'fused'}_{digest(fields)[:8]}"

    @functools.cached_property
    def statements(self) -> list[str]:
        summed = [("float32", step.args[0]) for step in statistics.of_rows(self.steps)]
        return self._statements([*self.stores, *summed])

    @property
    def statistics(self) -> str:
        return statistics.declarations(self.steps, self.row_stores or ())

    @functools.cached_property
    def summand(self) -> list[str]:
        """As ``statements``, for the one result that is summed over each head, if there is one."""
        stores = [("float32", place) for place in summands(self.steps)]
        return self._statements(stores) if stores else []

    def _statements(self, stores: Sequence[tuple[str, int]]) -> list[str]:
        if self.heads is None:
            return statements(statistics.for_elements(self.steps), stores)
        steps, places = flattened(self.steps, len(self.readers), (x for _, x in stores))
        return statements(steps, [(x[0], place) for x, place in zip(stores, places, strict=True)])

    @functools.cached_property
    def staged(self) -> list[int]:
        """The side inputs that TMA brings."""
        return [index for index, (kind, _) in enumerate(self.readers) if kind == "Staged"]

    @functools.cached_property
    def staged_sizes(self) -> list[int]:
        return [DTYPE_BYTES[self.readers[index][1]] for index in self.staged]

    @functools.cached_property
    def store_sizes(self) -> list[int]:
        return [STORE_BYTES[dtype] for dtype, _ in self.stores]

    @functools.cached_property
    def slot_bytes_per_element(self) -> int:
        """Even in floats, so that every slot is aligned for TMA's swizzle of a float piece."""
        widest = max(self.staged_sizes + self.store_sizes, default=1)
        return -(-max(sum(self.staged_sizes), sum(self.store_sizes), 1) // widest) * widest


@functools.lru_cache(maxsize=256)
def _shared(program: Program) -> Program:
    """An equal one whose cached properties may be known, as sizes change at run time."""
    return program


def _reader(place: int, side: Input, problem: Problem) -> str:
    """The cheapest class in sides.cuh that can address it."""
    (outer, row, col), epilogue = side.strides, problem.full_epilogue
    if problem.experts and place in problem.experts.tables:
        return "Lookup"
    if col == 0:
        return "Column"
    if row == 0 and side.period == problem.m:
        return "Row"
    if place in read_across(epilogue.steps):  # the readers below hold only one piece
        return "Strided"
    if epilogue.side_widths[place]:
        return "Repeated" if is_paired(side) else "Strided"
    if side.period != problem.m:
        return "Strided"
    multiple = ALIGNMENT_BYTES // DTYPE_BYTES[side.dtype]
    suits_tma = (
        side.aligned
        and not (problem.experts and problem.experts.scatters)
        and side.offset % multiple == 0
        and side.dtype != "bool"
        and col == 1
        and row >= problem.n
        and all(operands.is_stride(stride, multiple) for stride in (row, outer or row))
    )
    return "Staged" if suits_tma else "Strided"
