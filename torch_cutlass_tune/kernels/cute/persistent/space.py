"""The search space: which kernels and tile orders are worth trying on a problem."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from ....core.problem import Problem
from ... import elements, operands
from ...elements import ELEMENTS
from .kernel import PersistentKernel

_CLUSTERS = ((1, 1), (2, 1), (1, 2))

# Beyond these, the epilogue for that kind of bias spills registers.
_MAX_ACCUMULATORS = {"none": 208, "row": 192, "matrix": 128, "strided": 128}

# schedule, tile M, tile N, tile K in 16-bit elements, stages
_TILES = (
    ("pingpong", 64, 16, 128, 8),
    ("pingpong", 64, 32, 128, 8),
    ("pingpong", 64, 48, 128, 7),
    ("pingpong", 64, 64, 128, 6),
    ("pingpong", 64, 96, 128, 5),
    ("pingpong", 64, 128, 64, 8),
    ("pingpong", 64, 160, 64, 7),
    ("pingpong", 64, 192, 64, 6),
    ("pingpong", 64, 224, 64, 5),
    ("pingpong", 64, 256, 64, 5),
    ("pingpong", 128, 80, 64, 7),
    ("pingpong", 128, 96, 64, 6),
    ("pingpong", 128, 112, 64, 6),
    ("pingpong", 128, 128, 64, 6),
    ("pingpong", 128, 144, 64, 5),
    ("pingpong", 128, 160, 64, 5),
    ("pingpong", 128, 176, 64, 5),
    ("pingpong", 128, 192, 64, 4),
    ("pingpong", 128, 192, 64, 5),
    ("pingpong", 128, 208, 64, 4),
    ("pingpong", 192, 128, 64, 5),
    ("cooperative", 128, 64, 64, 8),
    ("cooperative", 128, 96, 64, 7),
    ("cooperative", 128, 128, 64, 6),
    ("cooperative", 128, 192, 64, 5),
    ("cooperative", 128, 256, 64, 4),
    ("cooperative", 256, 128, 64, 4),
)
# Promoting needs registers for one more slab, and both warpgroups at the tensor cores at once.
_PROMOTING_TILES = (
    ("cooperative", 128, 64, 64, 8),
    ("cooperative", 128, 96, 64, 7),
    ("cooperative", 128, 128, 64, 6),
    ("cooperative", 128, 160, 64, 5),
    ("cooperative", 128, 192, 64, 5),
    ("cooperative", 256, 96, 64, 4),
    ("cooperative", 256, 128, 64, 4),
)


def bias_kind(problem: Problem) -> str:
    """The cheapest reader in bias.cuh that can address the problem's bias."""
    if problem.bias is None or not problem.reads_bias:
        return "none"
    batch, row, col = problem.bias_strides
    if not problem.bias.aligned or col != 1 or batch % 2 or row % 2:
        return "strided"
    return "matrix" if row else "row"


def kernels(problem: Problem) -> Iterator[PersistentKernel]:
    wide, layout = problem.widened, operands.layout(*operands.views(problem))
    for kernel in _of_any_size(
        elements.label(problem), layout, bias_kind(problem), problem.products
    ):
        # Multicasting a short A would give up its short box, which gains far more.
        is_short = kernel.a_k_major and problem.m < kernel.tile_m
        if kernel.cluster_is_busy(wide) and not (is_short and kernel.cluster_n > 1):
            yield kernel


@functools.cache
def _of_any_size(element: str, layout: str, bias: str, products: int) -> list[PersistentKernel]:
    """In a gated pair, each product gets half of a tile's width."""
    found = []
    for schedule, m, n, k, stages in _PROMOTING_TILES if ELEMENTS[element].promotes else _TILES:
        k = k * 2 // ELEMENTS[element].size
        single = PersistentKernel(element, layout, m, n, k, 1, 1, schedule, stages, bias)
        # An N-major B is loaded in panels of at least 32 columns.
        fills_panels = n // products % (16 if single.b_k_major else 32) == 0
        if fills_panels and single.accumulators <= _MAX_ACCUMULATORS[bias]:
            found += [replace(single, cluster_m=x, cluster_n=y) for x, y in _CLUSTERS]
    return found
