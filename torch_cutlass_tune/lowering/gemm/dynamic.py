"""Tunes a GEMM with symbolic shapes: one contest against ATen for each bucket of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core.calls import Call
from ...core.decision import Decision
from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...profiler import progress
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner, Workload
from ...runtime import library
from ...runtime.table import FILLS_THE_GPU, Bucket, Table
from ...search.runoff import Rival
from ...store import recall
from ...tuning import ranks, recheck
from .. import recording
from ..contest import Contest, Request, competitors
from ..graph_state import GraphState
from ..nodes import CutlassChoice
from . import buckets
from .describe import LoweredGemm, Values, value_of


def choices(
    gemm: LoweredGemm, layout: Any, gpu: Gpu, settings: Settings, aten: list[Any]
) -> list[Any] | None:
    """The one choice to lower, or ``None`` if nothing was tuned. ``aten`` are ATen's choices."""
    axis, _ = buckets.varying(gemm)
    # All builds start before the first contest does.
    contests = {}
    for limit, values in _buckets(gemm, gpu, settings).items():
        problem, views = gemm.problem(values), gemm.views(values)
        workload = workload_of(gemm.call, problem, views, gpu, layout.device, settings)
        as_recorded = functools.partial(recording.item_of_gemm, gemm, values)
        contests[limit] = Contest(Request(workload, settings, as_recorded))
    with progress.bar(GraphState.current().steps_left):
        decisions = {limit: contest.decision() for limit, contest in contests.items()}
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
    rows = (Bucket(d.problem, d.candidate, d.built_by, limit) for limit, d in decisions.items())
    table = Table(tuple(rows), gemm.call, axis, has_library=bool(aten))
    return [CutlassChoice("cutlass_tune_dynamic", table, list(gemm.nodes.values()), layout)]


def workload_of(
    call: Call,
    problem: Problem,
    views: Sequence[View],
    gpu: Gpu,
    device: torch.device,
    settings: Settings,
) -> Workload:
    """One bucket's. Its one rival is the call that generated code would make of ATen."""

    def bind(operands: OperandSet) -> Callable[[], object]:
        op = library.op_for(call, problem.dtype)
        return functools.partial(op, *map(operands.tensor, views), out=operands.out)

    rivals = dict.fromkeys(_rivals(problem, settings), RivalRunner(tuple(views), bind))
    return Workload(problem, gpu, device, views, rivals)


def _buckets(gemm: LoweredGemm, gpu: Gpu, settings: Settings) -> dict[int, Values]:
    """Those that the example's size adds are left out where other runs could not match them."""
    every = buckets.buckets(gemm, settings.buckets, with_example=True)
    usual = buckets.buckets(gemm, settings.buckets, with_example=False)
    added = {limit: values for limit, values in every.items() if limit not in usual}
    example = value_of(buckets.varying(gemm)[1])
    if not added or max(usual, default=0) < min(example, FILLS_THE_GPU):
        return every
    if ranks.is_in_job():
        return usual
    GraphState.current().is_for_ranks = False
    if settings.record_file or not settings.why_not_tuning:
        return every
    for limit, values in added.items():
        problem = gemm.problem(values)
        contest = (problem, gpu, _rivals(problem, settings), settings)
        if recall.is_stored(*contest) or recheck.due(*contest):
            usual[limit] = values
    return {limit: usual[limit] for limit in sorted(usual)}


def _rivals(problem: Problem, settings: Settings) -> list[Rival]:
    return [Rival("aten", f"aten {problem.op}")] if "aten" in competitors(settings, problem) else []
