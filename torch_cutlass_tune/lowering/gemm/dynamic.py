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
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner, Workload
from ...runtime import library
from ...search.runoff import Rival
from .. import recording
from ..backends import backend_of
from ..buckets import Shapes
from ..contest import Request, competitors
from ..graph_state import GraphState
from ..nodes import CutlassChoice
from ..pins import Pin
from ..ranges import Range
from ..symbols import Values
from .describe import LoweredGemm


def choices(
    gemm: LoweredGemm, layout: Any, gpu: Gpu, settings: Settings, stock: list[Any], pin: Pin
) -> list[Any] | None:
    """The one choice to lower, or ``None`` if nothing was tuned. ``stock`` are Inductor's."""

    def request_at(values: Values) -> Request:
        problem, views = gemm.problem(values), gemm.views(values)
        workload = workload_of(gemm.call, problem, views, gpu, layout.device, settings)
        return Request(workload, settings, functools.partial(recording.item_of_gemm, gemm, values))

    state, problem = GraphState.current(), gemm.symbolic_problem()
    views = tuple(replace(view, buffer="") for view in gemm.symbolic_views())
    sizes = Range.dynamic(Shapes(problem, views), settings, request_at)
    if state.is_preview:
        state.previews.append(sizes)
        return None
    if not (decisions := dict(sizes.decisions())):
        reason = "no size was found at which it can be tuned, as when the GEMM is empty"
        state.add_settled(Decision.skipped(gemm.problem(), reason))
        return None
    example = next(iter(decisions))
    decisions[example] = pin.applied_to(decisions[example], dict)
    state.add_settled(decisions[example], sizes.listed(decisions))

    winners = {decision.winner for decision in decisions.values()} - {None}
    if not winners:
        return None
    if winners == {"aten"} and library.can_run(replace(gemm.problem(), m=1)):
        return [choice for choice in stock if backend_of(choice) == "aten"][:1]
    table, nodes = sizes.table(decisions, gemm.call), list(gemm.nodes.values())
    return [CutlassChoice("cutlass_tune_dynamic", table, nodes, layout, stock, problem.sizes)]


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

    aten = {Rival("aten", f"aten {problem.op}"): RivalRunner(tuple(views), bind)}
    rivals = aten if "aten" in competitors(settings, problem) else {}
    return Workload(problem, gpu, device, views, rivals)
