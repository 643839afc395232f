"""Tunes a GEMM with symbolic shapes: one contest against ATen for each bucket of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...core.calls import Call
from ...core.decision import Decision
from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner, Workload
from ...runtime import dispatch, library
from ...search.runoff import Rival
from ...store import recall
from ...tuning import ranks, recheck
from .. import recording
from ..graph_state import GraphState
from ..nodes import CutlassChoice
from . import buckets
from .describe import LoweredGemm, Values, value_of


def choices(
    gemm: LoweredGemm, layout: Any, gpu: Gpu, settings: Settings, aten: list[Any]
) -> list[Any] | None:
    """The one choice to lower, or ``None`` if nothing was tuned. ``aten`` are ATen's choices."""
    axis, _ = buckets.varying(gemm)
    has_library = bool(aten)
    # All builds start before the first contest does.
    contests = {
        limit: _bucket(gemm, values, layout, gpu, settings, has_library=has_library)
        for limit, values in _buckets(gemm, gpu, settings, has_library=has_library).items()
    }
    decisions = {limit: finish() for limit, finish in contests.items()}
    name = axis.upper() if len(axis) == 1 else f"a {axis}"
    for limit, decision in decisions.items():
        reason = f"for {name} up to {limit}: {decision.reason}"
        GraphState.current().add_settled(replace(decision, reason=reason))
    if not decisions:
        GraphState.current().add_settled(Decision.skipped(gemm.problem(), "the GEMM is empty"))

    winners = {decision.winner for decision in decisions.values()} - {None}
    if not winners:
        return None
    if winners == {"aten"} and library.can_run(replace(gemm.problem(), m=1)):
        return aten[:1]
    table = [
        dispatch.Bucket(limit, d.problem, d.candidate, d.built_by) for limit, d in decisions.items()
    ]
    spec = dispatch.spec_of(gemm.call, list(gemm.nodes), axis, table, has_library=has_library)
    nodes = list(gemm.nodes.values())
    return [CutlassChoice("cutlass_tune_dynamic", dispatch.DynamicGemm, spec, nodes, layout)]


def _buckets(
    gemm: LoweredGemm, gpu: Gpu, settings: Settings, *, has_library: bool
) -> dict[int, Values]:
    """Those that the example's size adds are left out where other runs could not match them."""
    every = buckets.buckets(gemm, settings.buckets, with_example=True)
    usual = buckets.buckets(gemm, settings.buckets, with_example=False)
    added = {limit: values for limit, values in every.items() if limit not in usual}
    example = value_of(buckets.varying(gemm)[1])
    if not added or max(usual, default=0) < min(example, dispatch.FILLS_THE_GPU):
        return every
    if ranks.is_in_job():
        return usual
    GraphState.current().is_for_ranks = False
    if settings.record_file or not settings.why_not_tuning:
        return every
    for limit, values in added.items():
        problem = gemm.problem(values)
        contest = (problem, gpu, _rivals(problem, has_library), settings)
        if recall.is_stored(*contest) or recheck.due(*contest):
            usual[limit] = values
    return {limit: usual[limit] for limit in sorted(usual)}


def _rivals(problem: Problem, has_library: bool) -> list[Rival]:
    return [Rival("aten", f"aten {problem.op}")] if has_library and library.can_run(problem) else []


def _bucket(
    gemm: LoweredGemm,
    values: Values,
    layout: Any,
    gpu: Gpu,
    settings: Settings,
    *,
    has_library: bool,
) -> Callable[[], Decision]:
    state, problem = GraphState.current(), gemm.problem(values)
    if not isinstance(state.plan(problem, gpu, settings), str):
        state.record(lambda: recording.item_of_gemm(gemm, values))
    views = gemm.views(values)
    return contest(gemm.call, problem, views, gpu, layout.device, settings, has_library)


def contest(
    call: Call,
    problem: Problem,
    views: Mapping[str, View],
    gpu: Gpu,
    device: torch.device,
    settings: Settings,
    has_library: bool,
) -> Callable[[], Decision]:
    """One bucket's. Its builds start at once, and the function does the rest."""
    state = GraphState.current()
    plan = state.plan(problem, gpu, settings)
    if isinstance(plan, str):
        return lambda: Decision.skipped(problem, plan)

    def bind(operands: OperandSet) -> Callable[[], object]:
        op = library.op_for(call, list(views), problem.dtype)
        return functools.partial(op, *map(operands.tensor, views.values()), out=operands.out)

    rivals = dict.fromkeys(_rivals(problem, has_library), RivalRunner((*views.values(),), bind))
    tuning, _ = state.tuning(Workload(problem, gpu, device, views, rivals), plan, settings, [])
    return tuning.finish
