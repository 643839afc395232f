"""Which swapped kernels and splits of K are worth trying on a problem."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....core.problem import ELEMENT_BYTES, Gpu, Problem
from ....core.weights import INT4
from ... import elements, operands
from ...elements import ELEMENTS
from ..persistent.fused_space import MAX_ROWS
from .kernel import SCHEDULE, SwappedKernel

MAX_SPLIT = 8
"""The largest cluster that every Hopper card can schedule."""

# Tile M, tile N, bytes of K, and stages. Up to 64 rows, some leave room for a second block.
_TILES = (
    (16, 64, 256, 3),
    (16, 64, 256, 5),
    (16, 64, 512, 5),
    (16, 128, 256, 3),
    (32, 64, 256, 4),
    (32, 64, 512, 4),
    (64, 64, 128, 7),
    (64, 64, 256, 3),
    (64, 64, 256, 7),
    (64, 64, 512, 3),
    (64, 128, 128, 9),
    (128, 64, 128, 9),
    (128, 64, 256, 4),
    (128, 128, 128, 7),
    (192, 128, 128, 5),
    (192, 192, 128, 4),
    (256, 64, 128, 5),
    (256, 128, 128, 4),
)
# For heads of 128 columns, which few of those can hold.
_WIDE_TILES = ((16, 128, 256, 5), (32, 128, 128, 5), (32, 128, 256, 5), (64, 128, 128, 4))
# For a quantised weight: tile M, N and K, and the blocks that share an SM. Stages fill the rest.
_WIDENING_TILES = (
    (16, 64, 256, 2),
    (16, 128, 128, 2),
    (16, 128, 256, 2),
    (16, 256, 256, 1),
    (32, 64, 256, 2),
    (32, 128, 128, 2),
    (32, 256, 128, 1),
    (64, 64, 128, 2),
    (64, 128, 128, 2),
    (64, 128, 256, 1),
    (64, 256, 128, 1),
    (128, 128, 128, 1),
    (128, 192, 128, 1),
    (192, 128, 128, 1),
    (256, 128, 64, 1),
    (256, 128, 128, 1),
)
_WIDENING_STAGES = range(8, 2, -1)
_DECODE_ROWS = 128
_MAX_PROMOTED_ROWS = 128  # beyond these, a second accumulator spills
_MIN_BYTES_OF_K = 512  # that a block takes of each row, if K is split


def kernels(problem: Problem) -> Iterator[SwappedKernel]:
    """For this dtype, layout and epilogue, whatever the sizes."""
    if problem.routing not in ("rows", "depth"):
        yield from (kernel for kernel in _of_any_width(problem) if kernel.can_reduce(problem))


def _of_any_width(problem: Problem) -> Iterator[SwappedKernel]:
    a, b = operands.views(problem)
    element, layout = elements.label(problem), operands.layout(a, b)
    blank = SwappedKernel(element, layout, 0, 0, 0, 1, 1, SCHEDULE, 0, "").with_epilogue_of(problem)
    multiple = blank.program.column_multiple if blank.program else 1
    if problem.is_quantised:
        yield from (kernel for kernel in _widening(blank) if kernel.tile_n % multiple == 0)
        return
    for m, n, k_bytes, stages in _TILES + _WIDE_TILES * (multiple == 128):
        if n % multiple or (m > _MAX_PROMOTED_ROWS and ELEMENTS[element].promotes):
            continue
        if a.k_major or m % 32 == 0:  # an M-major A is loaded in panels of at least 32 rows
            k = k_bytes // ELEMENTS[element].size
            yield _with_room(replace(blank, tile_m=m, tile_n=n, tile_k=k, stages=stages))


def _with_room(kernel: SwappedKernel) -> SwappedKernel:
    """A stage less, if block scales would leave an SM no room for one of its blocks."""
    if kernel.block_scale_bytes:
        shorter = replace(kernel, stages=kernel.stages - 1)
        if shorter.stages > 2 and shorter.blocks_per_sm > kernel.blocks_per_sm:
            return shorter
    return kernel


def _widening(blank: SwappedKernel) -> Iterator[SwappedKernel]:
    found = {}
    for m, n, k, sharers in _WIDENING_TILES:
        if (ELEMENTS[blank.element].b == INT4 and k % 128) or (m % 32 and not blank.a_k_major):
            continue
        sized = (replace(blank, tile_m=m, tile_n=n, tile_k=k, stages=x) for x in _WIDENING_STAGES)
        if kernel := next((x for x in sized if x.blocks_per_sm >= sharers), None):
            found[kernel.name] = kernel
    return iter(found.values())


def splits(kernel: SwappedKernel, problem: Problem, gpu: Gpu) -> list[int]:
    """Those that keep most SMs busy. Few rows get the lowest tile, and many must need a split."""
    if problem.batch * problem.m >= MAX_ROWS:
        return []
    tiles, room = sum(kernel.items_of_parts(problem)), gpu.sms * kernel.blocks_per_sm
    k_bytes = problem.k * ELEMENT_BYTES[problem.dtype]
    most = max(1, min(MAX_SPLIT, gpu.sms, k_bytes // max(kernel.k_bytes, _MIN_BYTES_OF_K)))
    fitting = [split for split in range(1, most + 1) if tiles * split <= room]
    useful = [split for split in fitting if tiles * split > gpu.sms / 2] or fitting[-1:]
    if problem.m > _DECODE_ROWS and problem.is_quantised:  # no other kernel takes it
        return sorted({1, *useful}) if kernel.tile_m >= _DECODE_ROWS else []
    if problem.m > _DECODE_ROWS:
        return [split for split in useful if split > 1 and kernel.tile_m >= _DECODE_ROWS]
    if kernel.tile_m != min(m for m, *_ in _TILES if m >= problem.m):
        return []
    return useful or [1, 2][:most]  # several waves, the last of which a split can fill better
