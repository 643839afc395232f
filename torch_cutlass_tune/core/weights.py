"""Frozen records of a quantised weight, which a kernel widens to the activations' dtype."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .epilogue import Input, Resize

INT4 = "int4"
"""As ``aten._weight_int4pack_mm`` packs it: codes from 0 to 15, which stand for -8 to 7."""

NARROW_BITS = {"int8": 8, "float8_e4m3fn": 8, INT4: 4}
GROUP_SIZES = (32, 64, 128, 256)
PACKINGS = (1, 2, 4)

SCALE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
SHIFT_BYTES = {**SCALE_BYTES, "int8": 1, "int32": 4}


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

    def resized(self, new: Resize) -> Groups:
        scales, shifts = (tuple(x.resized(new) for x in xs) for xs in (self.scales, self.shifts))
        return replace(self, scales=scales, shifts=shifts)
