"""The ways in which tensor cores multiply, and how kernel names spell them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ..core.epilogue import FLOAT8, ROUNDINGS
from ..core.problem import ELEMENT_BYTES, Problem
from ..core.weights import BLOCK_SHAPES, INT4, NARROW_BITS

_SHORT_NAMES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "tf32",
    "int8": "s8",
    INT4: "s4",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


@dataclass(frozen=True)
class Elements:
    """The dtypes of A and B."""

    a: str
    b: str
    fast_accum: bool = False
    blocks: tuple[int, int] | None = None
    """One of ``BLOCK_SHAPES``, for fp8 with block scales."""

    @property
    def size(self) -> int:
        return ELEMENT_BYTES[self.a]

    @property
    def short_names(self) -> tuple[str, str]:
        """As in PTX."""
        return _SHORT_NAMES[self.a], _SHORT_NAMES[self.b]

    @property
    def label(self) -> str:
        blocks = "blocks{}by{}".format(*self.blocks) if self.blocks else ""
        return "".join(dict.fromkeys(self.short_names)) + "fast" * self.fast_accum + blocks

    @property
    def widens(self) -> bool:
        """Whether B is quantised, and is widened to A's dtype."""
        return self.a in ROUNDINGS and self.b != self.a

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores' sums are added up again in float32, in more registers."""
        return self.a in FLOAT8 and not self.fast_accum


ELEMENTS = {
    elements.label: elements
    for elements in (
        *(Elements(dtype, dtype) for dtype in ELEMENT_BYTES),
        *itertools.starmap(Elements, itertools.product(FLOAT8, FLOAT8, (False, True))),
        *itertools.starmap(Elements, itertools.product(FLOAT8, FLOAT8, [False], BLOCK_SHAPES)),
        *itertools.starmap(Elements, itertools.product(ROUNDINGS, NARROW_BITS)),
    )
}


def label(problem: Problem) -> str:
    """Block scales are applied as sums are promoted, so they leave no use for fast sums."""
    dtypes, groups = (problem.dtype, problem.b_dtype or problem.dtype), problem.groups
    if groups and groups.of_a:
        return Elements(*dtypes, blocks=(groups.height, groups.width)).label
    return Elements(*dtypes, problem.fast_accum).label
