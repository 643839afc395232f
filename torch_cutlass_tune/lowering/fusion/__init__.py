"""Fuses the pointwise work after a graph's GEMMs into them, where that wins.

It runs on the finished graph, after all of Inductor's passes and the user's, just before lowering.
A region that loses stays as it is, and its GEMMs are pinned to the backend that won.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._inductor import config
from torch._inductor.pattern_matcher import stable_topological_sort

from ...core.problem import Gpu, Problem
from ...search import generator
from ...system import devices
from ...system.journal import warn_once
from ..caches import compile_settings
from ..contest import Contest
from ..gemm import describe
from ..graph_state import GraphState
from ..pins import MARK, Pin
from .flow import Flow, value_of
from .products import GemmNode
from .regions import find_regions
from .request import FusionRequest, outcome_of
from .rewrite import erase_replaced, rewrite


def fuse_epilogues(lowering: Any) -> None:
    """``lowering`` is the current ``GraphLowering``, which has not run yet."""
    graph = lowering.graph
    if not describe.is_autotuning() or getattr(config, "fallback_by_default", False):
        return
    used = {value_of(gemm.node).device for gemm in map(GemmNode.of, graph.nodes) if gemm}
    gpus = {device: card for device in used if isinstance(card := devices.gpu_of(device), Gpu)}
    if not gpus or describe.compile_refusal() or GraphState.current().is_lent:
        return
    settings = compile_settings()
    if not settings.fuse_epilogues:
        return

    def can_run(problem: Problem) -> bool:
        return any(generator.rank(problem, gpu, settings.search) for gpu in gpus.values())

    try:
        flow = Flow(graph)
        regions = find_regions(graph, flow, functools.cache(can_run))
    except Exception as error:  # any pass may have written the graph, and we have not changed it
        warn_once(f"a graph could not be read, so nothing in it is fused into a GEMM: {error!r}")
        return
    contests = [
        (region, gpu, Contest(FusionRequest.of(region, flow).request(gpu, settings)))
        for region in regions
        if (gpu := gpus.get(value_of(region.inputs[0]).device))
    ]
    outcomes = [(region, gpu, outcome_of(contest)) for region, gpu, contest in contests]
    # From the back, since a region's inputs may be nodes that an earlier one replaces.
    for region, gpu, decision in reversed(outcomes):
        if decision.candidate is not None:
            rewrite(graph, region, decision, gpu, settings.search)
        else:
            for gemm in region.products.gemms:
                gemm.node.meta[MARK] = Pin(decision.winner, decision)
    if winners := [region for region, _, decision in outcomes if decision.candidate]:
        erase_replaced(graph, winners)
        stable_topological_sort(graph)
        lowering.garbage_collect_values = False  # its list of last uses is out of date
