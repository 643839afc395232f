"""Tunes a graph's static GEMMs and fusions before it is lowered, the heaviest first.

All their builds start at once, so each is timed while the next ones build. Lowering then finds the
decisions made. A GEMM that Inductor lays out otherwise than it was traced is tuned when it comes.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch._inductor import config

from ..core.problem import Gpu, Problem
from ..profiler import progress
from ..system import devices
from ..system.deadline import spending
from . import fusion
from .caches import compile_settings
from .contest import Contest
from .fusion.alternatives import lowered
from .fusion.extract import Excerpt
from .fusion.flow import value_of
from .fusion.products import GemmNode
from .fusion.request import outcome_of
from .gemm import describe
from .graph_state import GraphState


def tune_ahead(lowering: Any) -> None:
    """``lowering`` is the current ``GraphLowering``, which has not run yet."""
    if not describe.is_autotuning() or getattr(config, "fallback_by_default", False):
        return
    gemms = list(filter(None, map(GemmNode.of, lowering.graph.nodes)))
    used = {value_of(gemm.node).device for gemm in gemms}
    gpus = {device: card for device in used if isinstance(card := devices.gpu_of(device), Gpu)}
    if not gpus or describe.compile_refusal() or (state := GraphState.current()).is_lent:
        return
    settings = compile_settings()

    fusions = fusion.find(lowering.graph, gpus, settings) if settings.fuse_epilogues else []
    in_regions = {gemm.node for found in fusions for gemm in found.region.products.gemms}
    plain = [x for x in gemms if x.node not in in_regions and value_of(x.node).device in gpus]
    for found in fusions:
        state.shares.add(found.problem, [gemm.problem for gemm in found.region.products.gemms])
    for gemm in plain:
        state.shares.add(gemm.problem)

    distinct: dict[Problem, GemmNode] = {gemm.problem: gemm for gemm in plain}
    has_order = len(state.shares) > 1 and not settings.why_not_tuning
    entries: list[fusion.Found | GemmNode] = [*fusions, *(distinct.values() if has_order else ())]
    entries.sort(key=lambda entry: -state.shares.of(entry.problem))
    contests = [
        _previewed(entry) if isinstance(entry, GemmNode) else entry.contest(settings)
        for entry in entries
    ]
    if has_order:
        _start_reserves(entries, contests)

    outcomes = {}
    with progress.bar(state.steps_left):
        for entry, contest in zip(entries, contests, strict=True):
            if contest and isinstance(entry, fusion.Found):
                outcomes[entry] = outcome_of(contest)
            elif contest:
                contest.decision()
    fusion.apply(lowering, {found: outcomes[found] for found in fusions}, settings)


def _start_reserves(entries: list[fusion.Found | GemmNode], contests: list[Contest | None]) -> None:
    """Queues the builds of the GEMMs that open fusions may have to meet, behind all others."""
    reserves = {
        gemm.problem: gemm
        for entry, contest in zip(entries, contests, strict=True)
        if isinstance(entry, fusion.Found) and contest and contest.has_rivals_to_meet
        for gemm in entry.region.products.gemms
    }
    for gemm in reserves.values():
        _previewed(gemm)


def _previewed(gemm: GemmNode) -> Contest | None:
    """Lowers a copy of the GEMM, since only that tells which rivals Inductor has for it."""
    # Inductor raises many kinds of error. It meets them again in the user's graph.
    with (
        contextlib.suppress(Exception),
        spending(),
        lowered(Excerpt.of(gemm.node), is_preview=True) as (_, state),
    ):
        return next(iter(state.contests()), None)
    return None
