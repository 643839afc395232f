"""Changes the graph as its fusions' contests have decided."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch._inductor.codecache import PyCodeCache

from ...core.decision import Decision
from ...core.settings import Settings
from ...store.recall import usable_finalists
from ...system.deadline import spending
from ...system.journal import warn_once
from ..contest import Contest, Request
from ..graph_state import GraphState
from ..pins import MARK, Pin
from ..ranges import Decisions, Range
from . import Fusion, reductions
from .regions import Region
from .request import outcome_of
from .rewrite import Lowering, lowering_of_dynamic, lowering_of_static, rewrite

# What a fused kernel may lose in one bucket, where the other buckets' gains are at stake.
_TOLERATED, _TOLERATED_US = 1.02, 1.0


def apply(lowering: Any, ranges: Mapping[Fusion, Range], settings: Settings) -> None:
    """Of a fusion that ``is_dropped``, the range holds only the bucket that showed it."""
    winners: dict[Region, Lowering] = {}
    for fusion, sizes in ranges.items():
        if decisions := sizes.decisions():
            settle = _settle_static if fusion.is_static else _settle_dynamic
            winners |= settle(fusion, sizes, decisions, settings)
    if winners:
        rewrite(lowering.graph, winners)


def is_dropped(fusion: Fusion, contest: Contest) -> bool:
    """Whether this bucket's contest leaves the fusion unfused in all."""
    if not fusion.may_be_dropped:
        return False
    return _kept_if_close(contest.decision(), contest.request).winner == "aten"


def _settle_static(
    fusion: Fusion, sizes: Range, decisions: Decisions, settings: Settings
) -> dict[Region, Lowering]:
    (decision,) = map(outcome_of, decisions.values())
    if decision.candidate is None:
        return _pinned(fusion, Pin(decision.winner, decision))
    return {x: lowering_of_static(x, decision, fusion.gpu, settings.search) for x in fusion.regions}


def _settle_dynamic(
    fusion: Fusion, sizes: Range, decisions: Decisions, settings: Settings
) -> dict[Region, Lowering]:
    if all(decision.candidate is None for decision in decisions.values()):
        return _pinned(fusion, Pin(contest=outcome_of(next(iter(decisions.values())))))
    if fusion.may_be_dropped:
        decisions = {x: _kept_if_close(d, sizes.requests[x]) for x, d in decisions.items()}

    outcomes = {limit: outcome_of(decision) for limit, decision in decisions.items()}
    table = sizes.table(outcomes, allows_aten=not fusion.may_be_dropped)
    example, listed = next(iter(outcomes.values())), list(sizes.listed(outcomes))
    try:
        with spending():
            for source in {source for _, source in fusion.unfused.values()}:
                PyCodeCache.load(source)  # or a failure would be the user's graph's
    except Exception as error:  # Inductor and Triton raise many kinds
        warn_once(f"{fusion.example} is not fused: Inductor could not compile it: {error!r}")
        return {}
    return {
        x: lowering_of_dynamic(x, table, example, listed, *code)
        for x, code in fusion.unfused.items()
    }


def _kept_if_close(decision: Decision, request: Request) -> Decision:
    """For a fusion whose work Inductor would merge with what follows, such as a norm.

    Once it is fused, one bucket alone cannot go back to that: its unfused code takes another pass.
    """
    if decision.winner != "aten":
        return decision
    workload, search = request.workload, request.settings.search
    usable = functools.partial(usable_finalists, decision, workload.gpu, (), search)
    fused = Pin("cutlass").applied_to(decision, usable)
    ours, theirs = (next(f for f in d.finalists if f.name == d.choice) for d in (fused, decision))
    if (
        fused is decision
        or ours.spaced_time_us > theirs.spaced_time_us * _TOLERATED + _TOLERATED_US
    ):
        return decision
    return replace(fused, reason=f"fused for the other sizes' sake, although {decision.reason}")


def _pinned(fusion: Fusion, pin: Pin) -> dict[Region, Lowering]:
    for gemm in fusion.gemms:
        gemm.node.meta[MARK] = Pin() if fusion.has_second_try else pin
        if pin.contest and (fusion.has_second_try or not reductions.stays_a_gemm(gemm)):
            GraphState.current().add_settled(pin.contest)
    return {}
