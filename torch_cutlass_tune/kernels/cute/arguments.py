"""The parts of a launch's argument that several cute kernels have."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.epilogue import DTYPE_BYTES, STORE_BYTES
from ...core.problem import ALIGNMENT_BYTES, ELEMENT_BYTES, Problem
from .. import operands
from ..elements import ELEMENTS
from ..plan import Pointer, TensorMap
from ..structs import FLOAT, INT, INT64, POINTER, Struct
from ..tiling import Tiling
from .epilogue.heads import is_paired

SIZES = {"alpha": FLOAT, "beta": FLOAT, "batch": INT, "m": INT, "n": INT, "k": INT}
"""Members that are named as the problem's fields."""

SIDE = Struct(
    "SideParams", data=POINTER, outer_stride=INT64, row_stride=INT64, col_stride=INT64, period=INT64
)
"""An ``Input`` of an epilogue."""

_BLOCK_SCALES = Struct("BlockScaleParams", data=POINTER, line_stride=INT64, group_stride=INT64)


class Store(NamedTuple):
    """One matrix of M rows that is written."""

    start: Pointer
    width: int
    pitch: int
    dtype: str


def sizes(problem: Problem) -> dict[str, object]:
    return {name: getattr(problem, name) for name in SIZES}


def has_narrow_panels(is_k_major: bool, extent: int) -> bool:
    """Whether an operand's tile is loaded 32 columns at a time, and not 64."""
    return not is_k_major and extent % 64 != 0


def operand_map(
    kernel: Tiling, start: Pointer, view: operands.OperandView, extent: int, sharers: int = 1
) -> TensorMap:
    """The box is one block's slice of one panel of OperandTile in operand.cuh."""
    size = ELEMENTS[kernel.element].size
    span = 32 if has_narrow_panels(view.k_major, extent) else 128 // size
    box = (span, (extent if view.k_major else kernel.tile_k) // sharers, 1)
    return TensorMap(start, view.sizes, view.strides, box, size, tf32=size == 4)


def is_batched(operand: TensorMap) -> bool:
    """Not if every batch reads the same matrix."""
    return operand.sizes[2] > 1


def weight_maps(kernel: Tiling, problem: Problem, sharers: int = 1) -> list[TensorMap]:
    extent = kernel.tile_n if problem.alternates else kernel.tile_n // problem.products
    maps = [operand_map(kernel, Pointer(1), operands.views(problem)[1], extent, sharers)]
    if (second := problem.full_epilogue.second_b) and not problem.alternates:
        start = Pointer(2, second.offset * ELEMENT_BYTES[second.dtype])
        view = operands.views(operands.second_product(problem))[1]
        maps.append(operand_map(kernel, start, view, extent, sharers))
    return maps


def side_start(problem: Problem, index: int, alignment: int = ALIGNMENT_BYTES) -> Pointer:
    side = problem.full_epilogue.sides[index]
    return Pointer(problem.first_side + index, side.offset * DTYPE_BYTES[side.dtype], alignment)


def sides(problem: Problem) -> list[dict[str, object]]:
    """The values of ``SIDE``."""
    epilogue, found = problem.full_epilogue, []
    for index, side in enumerate(epilogue.sides):
        at_once = 2 if epilogue.side_widths[index] and is_paired(side) else 1
        data = side_start(problem, index, at_once * DTYPE_BYTES[side.dtype])
        strides = zip(("outer_stride", "row_stride", "col_stride"), side.strides, strict=True)
        found.append({"data": data, "period": side.period, **dict(strides)})
    return found


def copies(problem: Problem) -> dict[str, object]:
    return {"copies": problem.heads.copies} if problem.heads else {}


def block_scale_members(kernel: Tiling) -> dict[str, Any]:
    return {"block_scales": (_BLOCK_SCALES, 3)} if ELEMENTS[kernel.element].blocks else {}


def block_scales(problem: Problem) -> dict[str, Any]:
    """The values of ``block_scale_members``: A's scales, and then each weight's."""
    if not (problem.groups and problem.groups.of_a):
        return {}
    found = []
    for index, x in enumerate(problem.groups.tensors):
        line, group = x.strides[:0:-1] if index else x.strides[1:]
        data = Pointer(1 + problem.products + index, 4 * x.offset, 4)
        found.append({"data": data, "line_stride": line, "group_stride": group})
    return {"block_scales": found}


def stores(problem: Problem) -> list[Store]:
    epilogue, first = problem.full_epilogue, len(problem.inputs())
    widths = (problem.n * count for count in epilogue.copies)
    matrices = list(enumerate(zip(epilogue.outputs, widths, strict=True), first))
    return [
        Store(Pointer(place, part * n * STORE_BYTES[out.dtype]), n, n * len(out.steps), out.dtype)
        for place, (out, n) in matrices[len(epilogue.row_stores) :]
        for part in range(len(out.steps))
    ]
