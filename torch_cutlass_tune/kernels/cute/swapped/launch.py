"""The launch plan of a swapped kernel."""

from __future__ import annotations

from typing import Any

from ....core.decision import Candidate
from ....core.problem import Problem
from ... import operands
from ...plan import WORKSPACE, Geometry, LaunchPlan, Pointer
from .. import arguments, combined, counters, experts
from ..epilogue import statistics
from .kernel import SwappedKernel

_MAX_BLOCKS = 2**30


def plan(
    kernel: SwappedKernel,
    candidate: Candidate,
    problem: Problem,
    sms: int,
    all_sms: int,
    is_steady: bool,
) -> LaunchPlan:
    """Each tile has a cluster of its own, unless fewer than all SMs may be used."""
    parts = problem.parts
    split = min(candidate.split, -(-problem.k // kernel.tile_k), max(1, sms // len(parts)))
    most = sms if sms < all_sms else _MAX_BLOCKS
    clusters = combined.clusters_of_parts(kernel, problem, most // split)
    blocks = sum(clusters) * split
    shared_bytes = kernel.launch_bytes(blocks, split, all_sms)
    geometry = Geometry((blocks, 1, 1), (split, 1, 1), kernel.threads, shared_bytes)
    values = [_values(kernel, part) | {"is_steady": is_steady} for part in parts]
    workspace_bytes = 0
    if problem.has_statistics:
        start = problem.batch * problem.m * counters.BYTES
        values[0] |= {"tag": counters.TAG, "row_counters": Pointer(WORKSPACE)}
        values[0] |= statistics.arguments(problem, start)
        workspace_bytes = start + 8 * statistics.words(problem, kernel.tile_n // problem.products)
    packed = combined.packed(kernel.params, problem, values, clusters)
    return LaunchPlan(((kernel.name, geometry),), packed, workspace_bytes)


def _values(kernel: SwappedKernel, problem: Problem) -> dict[str, Any]:
    rows = kernel.rows_loaded(problem)
    a = arguments.operand_map(kernel, Pointer(0), operands.views(problem)[0], rows)
    narrow = kernel.narrow
    weights: dict[str, Any] = (
        narrow.arguments(problem) if narrow else {"b": arguments.weight_maps(kernel, problem)}
    )
    maps = weights["b"][0], weights["b"][-1]
    return dict(
        **arguments.sizes(problem),
        **arguments.block_scales(problem),
        **arguments.copies(problem),
        **experts.arguments(problem),
        **combined.term_arguments(kernel, problem),
        a=a,
        **weights,
        sides=[] if kernel.suffix == "_bias_none" else arguments.sides(problem),
        stores=[{"data": x.start, "pitch": x.pitch} for x in arguments.stores(problem)],
        a_batched=arguments.is_batched(a),
        b_batched=[problem.weight_count > 1 and arguments.is_batched(x) for x in maps],
        stage_bytes=rows * kernel.k_bytes + kernel.weight_bytes,
    )
