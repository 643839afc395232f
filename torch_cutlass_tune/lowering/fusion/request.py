"""A region's request for a contest: its fused kernel against the GEMM and a pointwise kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...core.decision import Backend, Decision
from ...core.epilogue import ROUNDINGS
from ...core.levels import LEVELS
from ...core.problem import Gpu, Problem
from ...core.settings import Settings
from ...profiler.workload import Workload
from ...search.runoff import Rival
from ...store import record
from .. import recording
from ..contest import Contest, Request, competitors
from ..graph_state import GraphState
from ..pins import MARK, Pin
from .alternatives import Alternative, view_of
from .bound import bound_of
from .extract import Excerpt, Surroundings
from .flow import Flow, layout_of, value_of
from .programs import program_of
from .regions import Region


@dataclass(frozen=True)
class FusionRequest:
    """All that the contest needs of the graph, whether that is being compiled or was recorded."""

    problem: Problem
    operands: Sequence[Node]
    written: Sequence[Node]
    whole: Callable[[Mapping[str, object]], Excerpt]
    sequel: Excerpt

    @classmethod
    def of(cls, region: Region, flow: Flow) -> FusionRequest:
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

    def request(self, gpu: Gpu, settings: Settings) -> Request:
        unfused: list[Backend] = ["cutlass", *competitors(settings, self.problem)]
        rivals = {
            Rival(backend, f"{backend} + pointwise"): Alternative(
                self.whole({MARK: Pin(backend)}), backend
            )
            for backend in ([] if settings.fuse_epilogues == "always" else unfused)
        }
        has_sequel = bool(rivals) and self.sequel.computes
        sequel = Alternative(self.sequel, written=self.written) if has_sequel else None

        def compile_rivals() -> None:
            for alternative in (*rivals.values(), *filter(None, [sequel])):
                alternative.compile()

        views, bound = list(map(view_of, self.operands)), None
        runners = {rival: alternative.runner for rival, alternative in rivals.items()}
        # Triton can fuse too, so the bound does not hold for it.
        has_bound = {rival.backend for rival in rivals} == {"cutlass", "aten"}
        if (
            has_bound
            and LEVELS[settings.search.level].is_frugal
            and self.problem.dtype in ROUNDINGS
        ):
            bound, runner = bound_of(self.problem, views, needs_kernel=not has_sequel)
            runners[bound] = runner
        device, after = value_of(self.operands[0]).device, sequel.runner if sequel else None
        workload = Workload(self.problem, gpu, device, views, runners, after, bound)
        share = GraphState.current().shares.of(self.problem)
        return Request(workload, settings, self.recorded, (), compile_rivals, share)


def outcome_of(contest: Contest) -> Decision:
    """It has a ``candidate`` if the fused kernel has won."""
    decision = contest.decision()
    fused = decision.problem.full_epilogue.ops if decision.candidate else ()
    return replace(decision, fused=fused, alternatives=decision.finalists)
