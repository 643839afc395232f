"""One region's contest: its fused kernel against the GEMM with a pointwise kernel after it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...core.decision import Backend, Decision
from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...profiler.workload import FACTORS, Workload
from ...runtime import library
from ...search.runoff import Rival
from ...store import record
from ...system.journal import warn_once
from .. import backends, recording
from ..gemm import describe
from ..graph_state import GraphState
from ..pins import MARK, Pin
from .alternatives import Alternative, view_of
from .extract import Excerpt, Surroundings
from .flow import Flow, layout_of, value_of
from .programs import program_of
from .regions import Region


@dataclass(frozen=True)
class Brief:
    """All that a contest needs of the graph."""

    problem: Problem
    operands: Sequence[Node]
    written: Sequence[Node]
    whole: Callable[[Mapping[str, object]], Excerpt]
    sequel: Excerpt

    @classmethod
    def of(cls, region: Region, flow: Flow) -> Brief:
        around = Surroundings(region, flow)
        problem = region.traced_problem(around.description)
        return cls(problem, region.inputs, region.written, around.whole, around.sequel)

    def recorded(self) -> record.Item:
        whole = self.whole({})
        nodes = dict.fromkeys([*self.operands, *self.written, *whole.inputs, *self.sequel.inputs])
        places = {node: place for place, node in enumerate(nodes)}
        fusion = record.Fusion(
            list(map(layout_of, nodes)),
            [places[node] for node in self.operands],
            [places[node] for node in self.written],
            program_of(whole, places),
            program_of(self.sequel, places),
        )
        return recording.item_of(self.problem, fusion=fusion)


class Contest:
    """Its builds start at once, and ``outcome`` does the rest."""

    def __init__(self, brief: Brief, gpu: Gpu, settings: Settings) -> None:
        self.gpu = gpu
        self._problem = brief.problem
        state = GraphState.current()
        plan = state.plan(self._problem, gpu, settings)
        if isinstance(plan, str):
            self._tuning = None
            self._refusal = plan
            return
        try:
            state.record(brief.recorded)
        except ValueError as error:
            warn_once(f"{self._problem} is recorded only as a GEMM alone: {error}")

        rivals = {
            Rival(backend, f"{backend} + pointwise"): Alternative(
                brief.whole({MARK: Pin(backend)}), backend
            )
            for backend in _rival_backends(self._problem, settings)
        }
        has_sequel = bool(rivals) and brief.sequel.computes
        sequel = Alternative(brief.sequel, written=brief.written) if has_sequel else None
        self._alternatives = [*rivals.values(), *filter(None, [sequel])]

        roles = list(FACTORS[: 1 + self._problem.products])
        roles += [f"side {index}" for index in range(len(brief.operands) - len(roles))]
        workload = Workload(
            self._problem,
            gpu,
            value_of(brief.operands[0]).device,
            dict(zip(roles, map(view_of, brief.operands), strict=True)),
            {rival: alternative.runner for rival, alternative in rivals.items()},
            sequel.runner if sequel else None,
        )
        self._tuning, _ = state.tuning(workload, plan, settings, [])

    def outcome(self) -> Decision:
        """It has a ``candidate`` if the fused kernel has won.

        Contests of one problem share a tuning, so they must be asked in the order of their making.
        """
        if self._tuning is None:
            return Decision.skipped(self._problem, self._refusal)
        decision = self._tuning.finish(self._compile_alternatives)
        assert self._problem.epilogue is not None
        fused = self._problem.epilogue.ops if decision.candidate else ()
        return replace(decision, fused=fused, alternatives=decision.finalists)

    def _compile_alternatives(self) -> None:
        for alternative in self._alternatives:
            alternative.compile()


def _rival_backends(problem: Problem, settings: Settings) -> list[Backend]:
    if settings.fuse_epilogues == "always":
        return []
    is_there: dict[Backend, bool] = {
        "aten": backends.is_listed("ATEN") and library.can_run(problem),
        "triton": backends.is_listed("TRITON") and describe.is_max_autotune(),
    }
    return ["cutlass", *(name for name in is_there if is_there[name] and settings.stock_fallback)]
