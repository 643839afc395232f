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
    tunes_plain_ahead = len(state.shares) > 1 and not settings.why_not_tuning
    entries: list[fusion.FusibleRegion | GemmNode] = [
        *fusions,
        *(distinct.values() if tunes_plain_ahead else ()),
    ]
    entries.sort(key=lambda entry: -state.shares.of(entry.problem))
    contests = [
        _previewed(entry) if isinstance(entry, GemmNode) else entry.contest(settings)
        for entry in entries
    ]
    if tunes_plain_ahead:
        _build_unfused_gemms(entries, contests)

    outcomes = {}
    with progress.bar(state.steps_left):
        for entry, contest in zip(entries, contests, strict=True):
            if contest and isinstance(entry, fusion.FusibleRegion):
                outcomes[entry] = outcome_of(contest)
            elif contest:
                contest.decision()
    fusion.apply(lowering, {found: outcomes[found] for found in fusions}, settings)


def _build_unfused_gemms(
    entries: list[fusion.FusibleRegion | GemmNode], contests: list[Contest | None]
) -> None:
    """Queues, behind all others, the builds of the plain GEMMs that fusions may compete with."""
    unfused = {
        gemm.problem: gemm
        for entry, contest in zip(entries, contests, strict=True)
        if isinstance(entry, fusion.FusibleRegion) and contest and contest.has_rivals_to_meet
        for gemm in entry.region.products.gemms
    }
    for gemm in unfused.values():
        _previewed(gemm)


def _previewed(gemm: GemmNode) -> Contest | None:
    """Starts the GEMM's contest by lowering a copy, since only that shows Inductor's choices."""
    # Inductor raises many kinds of error. It meets them again in the user's graph.
    with (
        contextlib.suppress(Exception),
        spending(),
        lowered(Excerpt.of(gemm.node), is_preview=True) as (_, state),
    ):
        return next(iter(state.contests()), None)
    return None
