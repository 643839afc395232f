"""Which persistent kernels suit groups of rows or of K, and how much work those groups are."""

from __future__ import annotations

from dataclasses import replace

from ....core.problem import Problem
from ..source import SHARED_LIMIT
from .kernel import PersistentKernel

_MAX_GATHERED_ROWS = 128  # of a tile: the producer has no registers for the sources of more


def suits(kernel: PersistentKernel, problem: Problem) -> bool:
    assert problem.experts is not None
    if problem.experts.gathers_from and (
        kernel.cluster_n > 1 or kernel.tile_m > _MAX_GATHERED_ROWS
    ):
        return False
    fits = kernel.launch_bytes(problem.routing) <= SHARED_LIMIT
    return fits and kernel.cluster_is_busy(mean_of(problem).widened)


def mean_of(problem: Problem) -> Problem:
    """A batch of equal matrices that is about as much work as the typical groups."""
    if problem.routing == "depth":
        return replace(problem, k=-(-problem.k // problem.batch), experts=None)
    busy = problem.weights_read
    return replace(problem, batch=busy, m=-(-problem.m // busy), experts=None)


def typical_items(kernel: PersistentKernel, problem: Problem) -> int:
    if problem.routing == "depth":
        return kernel.items(problem.widened)
    rows = kernel.tile_m * kernel.cluster_m
    return sum(-(-size // rows) for size in problem.typical_sizes) * kernel.grid(problem.widened)[1]


def most_items(kernel: PersistentKernel, problem: Problem) -> int:
    """Each group of rows may end in a tile of its own."""
    ragged = min(problem.weight_count, problem.m) * (problem.routing == "rows")
    return kernel.items(problem.widened) + ragged * kernel.grid(problem.widened)[1]
