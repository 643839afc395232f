"""The parts of a launch's arguments that several cute kernels have.

A place is that of a tensor among the addresses of ``Launcher.bind``, and offsets are in bytes.
"""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from ...core.epilogue import DTYPE_BYTES, STORE_BYTES, Input
from ...core.problem import ELEMENT_BYTES, Problem
from .. import driver, operands
from ..elements import ELEMENTS
from ..tiling import Tiling
from .persistent.fused_space import second_product

SIDE = struct.Struct("<Q4q")
"""struct SideParams in side_params.cuh."""


class Store(NamedTuple):
    """One M x N matrix that is written."""

    place: int
    offset: int
    pitch: int
    dtype: str


def operand_map(
    kernel: Tiling, view: operands.OperandView, extent: int, sharers: int = 1
) -> driver.TensorMapShape:
    """The box is one block's slice of one panel of OperandTile in operand.cuh."""
    size = ELEMENTS[kernel.element].size
    span = 128 // size if view.k_major or extent % 64 == 0 else 32
    box = (span, (extent if view.k_major else kernel.tile_k) // sharers, 1)
    return driver.TensorMapShape(view.sizes, view.strides, box, size, tf32=size == 4)


def weights(problem: Problem) -> list[tuple[operands.OperandView, int, int]]:
    """The view, place and offset of each."""
    found = [(operands.views(problem)[1], 1, 0)]
    if problem.epilogue and (second := problem.epilogue.second_b):
        view = operands.views(second_product(problem))[1]
        found.append((view, 2, second.offset * ELEMENT_BYTES[second.dtype]))
    return found


def stores(problem: Problem) -> list[Store]:
    if (epilogue := problem.epilogue) is None:
        return [Store(3, 0, problem.n, problem.dtype)]
    first = 1 + epilogue.products + len(epilogue.sides)
    return [
        Store(place, i * problem.n * STORE_BYTES[out.dtype], problem.n * len(out.steps), out.dtype)
        for place, out in enumerate(epilogue.outputs, first)
        for i in range(len(out.steps))
    ]


def pack_side(params: ctypes.Array[ctypes.c_char], at: int, side: Input, address: int) -> None:
    data = address + side.offset * DTYPE_BYTES[side.dtype]
    SIDE.pack_into(params, at, data, *side.strides, side.period)
