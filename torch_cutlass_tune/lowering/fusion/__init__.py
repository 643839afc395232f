"""Fuses the pointwise work after a graph's GEMMs into them, where that wins.

It runs on the finished graph, after all of Inductor's passes and the user's, just before lowering.
A region that loses stays as it is, and its GEMMs are pinned to the backend that won.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph

from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...profiler.operands import View
from ...profiler.workload import Workload
from ...search import generator
from ...system.journal import warn_once
from ..buckets import Shapes
from ..contest import competitors
from ..cpp.limits import can_hold_unfused
from ..ranges import Range
from ..symbols import at
from . import cache_stores, centring, head_order, norms, statistics, streams
from .alternatives import source_of, view_of
from .excerpt import Excerpt
from .extract import Surroundings
from .flow import Flow, detach_sizes, value_of
from .gemms import GemmNode
from .regions import Region, find_regions
from .request import FusionRequest
from .sums import offer_float32

_FEW_ROWS = 128  # up to which a fused kernel mostly beats any bound, and so meets no other rival


@dataclass(frozen=True, eq=False)
class Fusion:
    """Regions that one of our kernels could run, and that are alike."""

    regions: dict[Region, Surroundings]
    request: FusionRequest
    """The first region's, which stands for all."""
    gpu: Gpu

    @property
    def gemms(self) -> list[GemmNode]:
        return [gemm for region in self.regions for gemm in region.gemms]

    @property
    def example(self) -> Problem:
        return self.request.problem.resized(at())

    @property
    def is_static(self) -> bool:
        return self.request.is_static

    @property
    def has_second_try(self) -> bool:
        return next(iter(self.regions)).has_second_try

    @property
    def may_be_dropped(self) -> bool:
        """Whether one lost bucket can leave it unfused in all.

        A bucket's own unfused code would take another pass, or copy bare products.
        """
        costs_more = self.request.sequel.computes or self.request.problem.is_combined
        return not self.is_static and (costs_more or not self.request.has_tail)

    def range(self, settings: Settings) -> Range:
        request = functools.partial(self.request.request, self.gpu, settings)
        if self.is_static:
            return Range.static(request())
        a, *others = map(view_of, self.request.tensors)
        if self.gemms[0].weight:  # whose tensor may have any shape
            shape = (*a.shape[:-2], a.shape[-1], self.request.problem.n)
            others.insert(0, View("", shape, (0,) * len(shape)))
        shapes = Shapes(self.request.problem, (a, *others), obeys_guards=True)
        return Range.dynamic(shapes, settings, request)

    @functools.cached_property
    def unfused(self) -> dict[Region, tuple[Excerpt, str]]:
        """For the sizes at which no fused kernel runs: each region's work, and its source."""
        found, sources = {}, dict[object, str]()
        for region, around in self.regions.items():
            excerpt = around.unfused()
            if (key := (excerpt.outline(), *excerpt.symbols)) not in sources:
                sources[key] = source_of(excerpt)
            found[region] = excerpt, sources[key]
        return found

    def start_compiling(self, first: Workload) -> None:
        """Has Inductor compile, in the background, the code that its contests will probably need.

        ``first`` is the workload of its first contest.
        """
        if self._is_likely_to_meet_rivals(first):
            self.request.start_rivals()
        if not self.is_static:
            with contextlib.suppress(Exception):  # it is met again, and reported, if this wins
                _ = self.unfused

    def _is_likely_to_meet_rivals(self, first: Workload) -> bool:
        problem = first.problem
        if first.bound is None and (problem.experts or not self.is_static):
            return True
        if self.is_static and problem.m <= _FEW_ROWS:
            return False
        # For these the bound does much less than any rival, so it is seldom beaten.
        return problem.is_quantised or (self.request.sequel.computes and not problem.experts)


def prepare(graph: Graph, gemms: Sequence[GemmNode], combinable: Sequence[GemmNode]) -> None:
    """Rewrites the graph so that more of it fits into regions. It computes the same afterwards."""
    cache_stores.delay(graph, combinable)
    head_order.reorder(combinable)
    if combinable:
        streams.widen_streams(graph)
        centring.centre_streams(graph)
    offer_float32(graph, gemms)
    statistics.split_maxima(graph, combinable)
    norms.defer_factors(graph, combinable)


def find(
    graph: Graph, gemms: Sequence[GemmNode], gpus: Mapping[torch.device, Gpu], settings: Settings
) -> list[Fusion]:
    @functools.cache
    def can_run(problem: Problem) -> bool:
        example = problem.resized(at())
        return any(generator.rank(example, gpu, settings.search) for gpu in gpus.values())

    @functools.cache
    def can_fuse(example: Problem) -> bool:
        fused = replace(example, epilogue=example.full_epilogue, bias=None)
        return not all(generator.refusal(fused, gpu, settings.search) for gpu in gpus.values())

    try:
        detach_sizes(graph)
        if settings.fuse_epilogues:
            prepare(graph, gemms, [x for x in gemms if x.may_combine and can_fuse(x.example)])
        flow = Flow(graph)
        regions = find_regions(
            [gemm.node for gemm in gemms],
            flow,
            can_run,
            fuses=bool(settings.fuse_epilogues),
        )
    except Exception as error:  # any pass may have written the graph, and it computes the same
        warn_once(f"a graph could not be read, so nothing in it is fused into a GEMM: {error!r}")
        return []

    meets_only_triton = competitors(settings) == ["triton"]  # which no bucket does
    fusions: dict[object, Fusion] = {}
    for region in regions:
        around, device = Surroundings(region, flow), value_of(region.inputs[0]).device
        request = FusionRequest.of(region, around)
        may_be_dynamic = region.is_whole and can_hold_unfused(device) and not meets_only_triton
        if device in gpus and (request.is_static or may_be_dynamic):
            key = (device, request.problem, request.is_static)
            fusions.setdefault(key, Fusion({}, request, gpus[device])).regions[region] = around
    return list(fusions.values())
