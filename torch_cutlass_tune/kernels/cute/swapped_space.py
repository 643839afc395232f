"""Which swapped kernels and splits of K are worth trying on a problem."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...problem import Gpu, Problem
from .. import elements, operands
from ..elements import ELEMENTS
from .fused_space import MAX_ROWS
from .swapped_kernel import SCHEDULE, SwappedKernel

MAX_SPLIT = 8
"""The largest cluster that every Hopper card can schedule."""

# tile M, tile N, bytes of K, stages
_TILES = (
    (16, 64, 128, 10),
    (16, 64, 256, 5),
    (16, 64, 256, 3),
    (16, 64, 512, 5),
    (16, 128, 128, 6),
    (16, 128, 256, 3),
    (32, 64, 256, 4),
    (32, 64, 128, 9),
    (32, 128, 128, 5),
    (64, 64, 128, 7),
    (64, 64, 256, 3),
    (64, 64, 256, 7),
    (64, 128, 128, 4),
    (64, 128, 128, 9),
    (128, 64, 128, 4),
    (128, 64, 128, 9),
    (128, 128, 128, 3),
    (128, 128, 128, 7),
    (128, 192, 128, 5),
    (192, 128, 128, 5),
    (192, 192, 128, 4),
    (256, 64, 128, 5),
    (256, 128, 128, 4),
)
_MAX_PROMOTED_ROWS = 128  # beyond these, a second accumulator spills
_MIN_BYTES_OF_K = 512  # that a block takes of each row, if K is split


def kernels(problem: Problem) -> Iterator[SwappedKernel]:
    """For this dtype, layout and epilogue, whatever the sizes."""
    a, b = operands.views(problem)
    element, layout = elements.label(problem), operands.layout(a, b)
    blank = SwappedKernel(element, layout, 0, 0, 0, 1, 1, SCHEDULE, 0, "").with_epilogue_of(problem)
    size, promotes = ELEMENTS[element].size, ELEMENTS[element].promotes
    for m, n, k_bytes, stages in _TILES:
        kernel = replace(blank, tile_m=m, tile_n=n, tile_k=k_bytes // size, stages=stages)
        # An operand that is not K-major is loaded in panels of at least 32.
        if (a.k_major or m % 32 == 0) and (b.k_major or n // problem.products % 32 == 0):
            is_crowded = m > _MAX_PROMOTED_ROWS or (
                m == 128 and kernel.threads * kernel.blocks_per_sm > 320
            )
            if not (promotes and is_crowded):
                yield kernel


def splits(kernel: SwappedKernel, problem: Problem, gpu: Gpu) -> Iterator[int]:
    """Nothing if the tile's height does not suit, or if the output alone fills the GPU."""
    if problem.batch * problem.m >= MAX_ROWS:
        return
    is_decode = problem.m <= 128
    if is_decode and not (
        problem.m <= 2 * kernel.tile_m and kernel.tile_m < max(17, 2 * problem.m)
    ):
        return
    if (not is_decode and kernel.tile_m < 128) or (kernel.tile_m == 16 and problem.m > 16):
        return
    tiles = kernel.items(problem.widened)
    room = gpu.sms * kernel.blocks_per_sm
    if tiles > room and not is_decode:
        return
    k_bytes = problem.k * kernel.k_bytes // kernel.tile_k
    most = max(1, min(MAX_SPLIT, k_bytes // max(kernel.k_bytes, _MIN_BYTES_OF_K), gpu.sms))
    useful = [
        s
        for s in range(1, most + 1)
        if gpu.sms / 2 < tiles * s <= room * (3 if is_decode and s < 5 else 1)
    ]
    yield from useful or [1 if tiles > room else most]
