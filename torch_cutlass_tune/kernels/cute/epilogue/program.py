"""The part of an epilogue that is compiled into a kernel."""

from __future__ import annotations

import functools
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from ....core.epilogue import DTYPE_BYTES, STORE_BYTES, Input, Step
from ....core.problem import ALIGNMENT_BYTES, Problem
from ....system.files import digest
from ... import operands
from ..combined import Combination
from ..experts import MEMBERS, Form
from .expressions import statements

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

    @classmethod
    def of(cls, problem: Problem) -> Program:
        epilogue = problem.full_epilogue
        readers, staged_bytes = [], 0
        for place, side in enumerate(epilogue.sides):
            is_table = problem.experts and place in problem.experts.tables
            kind = "Lookup" if is_table else _reader(side, problem)
            staged_bytes += DTYPE_BYTES[side.dtype] * (kind == "Staged")
            is_too_many = kind == "Staged" and staged_bytes > _MAX_STAGED_BYTES
            readers.append(("Strided" if is_too_many else kind, side.dtype))
        scaling = None
        if (x := problem.groups) and problem.is_quantised:
            shift = x.shifts[0].dtype if x.shifts else None
            scaling = Scaling(x.size, x.scales[0].dtype, shift, x.has_zero_points, x.packing)
        stores, forms = tuple(epilogue.stores), (Form.of(problem), Combination.of(problem))
        return _shared(cls(epilogue.steps, epilogue.products, (*readers,), stores, scaling, *forms))

    @property
    def members(self) -> dict[str, Any]:
        """Those that its experts or its combination add to a kernel's argument."""
        if self.combination:
            return self.combination.members
        return MEMBERS if self.experts else {}

    def wrapped(self, config: str) -> str:
        """The C++ type ``config``, extended for any experts, joined parts or summed terms."""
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
        return statements([Step.parse(step) for step in self.steps], self.stores)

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
        widest = max(self.staged_sizes + self.store_sizes)
        return -(-max(sum(self.staged_sizes), sum(self.store_sizes)) // widest) * widest


@functools.lru_cache(maxsize=256)
def _shared(program: Program) -> Program:
    """An equal one whose cached properties may be known, as sizes change at run time."""
    return program


def _reader(side: Input, problem: Problem) -> str:
    """The cheapest class in sides.cuh that can address it."""
    outer, row, col = side.strides
    if col == 0:
        return "Column"
    if side.period != problem.m:
        return "Strided"
    if row == 0:
        return "Row"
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
