"""Frozen records of quantised weights, and of the scales that a main loop applies."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .epilogue import Input, Resize

INT4 = "int4"
"""As ``aten._weight_int4pack_mm`` packs it: codes from 0 to 15, which stand for -8 to 7."""

NARROW_BITS = {"int8": 8, "float8_e4m3fn": 8, INT4: 4}
GROUP_SIZES = (32, 64, 128, 256)
PACKINGS = (1, 2, 4)

BLOCK = 128
BLOCK_SHAPES = ((1, BLOCK), (1, 1), (BLOCK, 1))
"""Of block-scaled fp8: how many rows of A share a scale, and how many columns of B."""

SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
SHIFT_BYTES = {**SCALE_BYTES, "int8": 1, "int32": 4, "int64": 8}


@dataclass(frozen=True)
class Groups:
    """A scale, and perhaps a shift, for each ``size`` elements of K in a column.

    There is one tensor of each for each weight, and its rows are the groups. A scale for a whole
    column needs none of this: it is a step of the epilogue.
    """

    size: int
    scales: tuple[Input, ...]
    shifts: tuple[Input, ...] = ()
    """In an ``INT4`` weight, each follows its scale in memory."""
    has_zero_points: bool = False
    """Whether the weight is ``(code - shift) * scale``, and not ``code * scale + shift``."""
    packing: int = 0
    """Of an ``INT4`` weight: the last size of its packed tensor."""
    of_a: Input | None = None
    """In block-scaled fp8, A has scales too. Their columns are the groups."""
    height: int = 1
    """How many of A's rows share a scale."""
    width: int = 1
    """How many of a weight's columns do."""

    @property
    def tensors(self) -> tuple[Input, ...]:
        """In a launch's order."""
        return (*filter(None, [self.of_a]), *self.scales, *self.shifts)

    def resized(self, new: Resize) -> Groups:
        scales, shifts = (tuple(x.resized(new) for x in xs) for xs in (self.scales, self.shifts))
        of_a = self.of_a and self.of_a.resized(new)
        return replace(self, scales=scales, shifts=shifts, of_a=of_a)
