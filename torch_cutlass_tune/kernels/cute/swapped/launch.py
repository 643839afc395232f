"""The launch plan of a swapped kernel."""

from __future__ import annotations

from typing import Any

from ....core.decision import Candidate
from ....core.problem import Problem
from ... import operands
from ...plan import Geometry, LaunchPlan, Pointer
from .. import arguments, combined, experts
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
    values = [_values(kernel, part) | _head_start(kernel, part, is_steady) for part in parts]
    packed = combined.packed(kernel.params, problem, values, clusters)
    workspace_bytes = statistics.workspace_bytes(problem, kernel.tile_n // problem.products)
    return LaunchPlan(kernel.name, geometry, packed, workspace_bytes)


def _head_start(kernel: SwappedKernel, problem: Problem, is_steady: bool) -> dict[str, int]:
    """How many blocks of the weights it loads, and how many it brings into L2, before it waits.

    Half a ring in L2 gains a decode layer 4%. More holds up the loads when the kernel before is
    short, and so does any if several clusters ask for the same columns.
    """
    if problem.routing or problem.m > kernel.tile_m:
        return {}
    if is_steady and not problem.terms:
        return {"early_blocks": kernel.stages}
    return {"prefetched_blocks": kernel.stages // 2}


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
        **statistics.arguments(problem),
        **combined.term_arguments(kernel, problem),
        a=a,
        **weights,
        sides=[] if kernel.suffix == "_bias_none" else arguments.sides(problem),
        stores=[{"data": x.start, "pitch": x.pitch} for x in arguments.stores(problem)],
        a_batched=arguments.is_batched(a),
        b_batched=[problem.weight_count > 1 and arguments.is_batched(x) for x in maps],
        stage_bytes=rows * kernel.k_bytes + kernel.weight_bytes,
    )
