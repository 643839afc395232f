"""Fuses the pointwise work after a graph's GEMMs into them, where that wins.

It runs on the finished graph, after all of Inductor's passes and the user's, just before lowering.
A region that loses stays as it is, and its GEMMs are pinned to the backend that won.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph

from ...core.decision import Decision
from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...search import generator
from ...system.journal import warn_once
from ..contest import Contest
from ..pins import MARK, Pin
from .flow import Flow, value_of
from .regions import Region, find_regions
from .request import FusionRequest
from .rewrite import erase_replaced, rewrite


@dataclass(frozen=True, eq=False)
class FusibleRegion:
    """A region that one of our kernels could run."""

    region: Region
    request: FusionRequest
    gpu: Gpu

    @property
    def problem(self) -> Problem:
        return self.request.problem

    def contest(self, settings: Settings) -> Contest:
        return Contest(self.request.request(self.gpu, settings))


def find(graph: Graph, gpus: Mapping[torch.device, Gpu], settings: Settings) -> list[FusibleRegion]:
    def can_run(problem: Problem) -> bool:
        return any(generator.rank(problem, gpu, settings.search) for gpu in gpus.values())

    try:
        flow = Flow(graph)
        regions = find_regions(graph, flow, functools.cache(can_run))
    except Exception as error:  # any pass may have written the graph, and we have not changed it
        warn_once(f"a graph could not be read, so nothing in it is fused into a GEMM: {error!r}")
        return []
    return [
        FusibleRegion(region, FusionRequest.of(region, flow), gpu)
        for region in regions
        if (gpu := gpus.get(value_of(region.inputs[0]).device))
    ]


def apply(lowering: Any, outcomes: dict[FusibleRegion, Decision], settings: Settings) -> None:
    """``outcomes`` are in the order that ``find`` gave."""
    graph = lowering.graph
    # From the back, since a region's inputs may be nodes that an earlier one replaces.
    for found, decision in reversed(outcomes.items()):
        if decision.candidate is not None:
            rewrite(graph, found.region, decision, found.gpu, settings.search)
        else:
            for gemm in found.region.products.gemms:
                gemm.node.meta[MARK] = Pin(decision.winner, decision)
    if winners := [found.region for found, decision in outcomes.items() if decision.candidate]:
        erase_replaced(graph, winners)
        stable_topological_sort(graph)
        lowering.garbage_collect_values = False  # its list of last uses is out of date
