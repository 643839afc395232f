"""A region's request for a contest: its fused kernel against the GEMM and a pointwise kernel."""

from __future__ import annotations

import functools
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
from ..contest import Request, competitors
from ..graph_state import GraphState
from ..pins import MARK, Pin
from ..symbols import Values, at
from . import reductions
from .alternatives import Alternative, view_of
from .bound import bound_of
from .excerpt import Excerpt
from .extract import Surroundings
from .flow import base_of, layout_of, symbols_of, value_of
from .gemms import GEMMS, INT4_GEMM
from .programs import program_of
from .regions import Region


@dataclass(frozen=True)
class FusionRequest:
    """All that the contest needs of the graph, whether that is being compiled or was recorded."""

    problem: Problem
    """Its sizes may be symbolic."""
    operands: Sequence[Node]
    written: Sequence[Node]
    whole: Callable[[Mapping[str, object]], Excerpt]
    """What the alternatives run. It has no GEMM if it is a reduction, or if there are none."""
    sequel: Excerpt

    @classmethod
    def of(cls, region: Region, around: Surroundings) -> FusionRequest:
        problem = region.traced_problem(around.sequel.outline())

        def whole(marks: Mapping[str, object]) -> Excerpt:
            if all(map(reductions.suits, region.gemms)):
                return reductions.within(around.whole({}))
            return around.whole(marks) if region.gemms[0].has_rival else around.sequel

        return cls(problem, region.inputs, region.written, whole, around.sequel)

    @functools.cached_property
    def tensors(self) -> list[Node]:
        """All that any form of it takes, the operands first."""
        return [*self.operands, *self.written, *self.whole({}).inputs, *self.sequel.inputs]

    @functools.cached_property
    def is_static(self) -> bool:
        return not symbols_of([*self.operands, *self.written])

    @functools.cached_property
    def has_tail(self) -> bool:
        """Whether ATen's own GEMMs would leave any of its work, beyond scaling A."""
        results = self.whole({}).nodes[-1].all_input_nodes
        return self.problem.is_quantised or any(base_of(x).target not in GEMMS for x in results)

    def problem_at(self, bucket: Values | None) -> Problem:
        if self.is_static:
            return self.problem
        problem = self.problem.resized(at(bucket))
        epilogue = replace(problem.full_epilogue, followed_by=self.sequel.outline(at(bucket)))
        return replace(problem, epilogue=epilogue)

    def recorded(self, bucket: Values | None) -> record.Item:
        places, resize = {x: i for i, x in enumerate(dict.fromkeys(self.tensors))}, at(bucket)
        fusion = record.Fusion(
            [layout_of(node).resized(resize) for node in places],
            [places[node] for node in self.operands],
            [places[node] for node in self.written],
            program_of(self.whole({}), places, resize),
            program_of(self.sequel, places, resize),
        )
        return recording.item_of(
            self.problem_at(bucket), fusion=fusion, is_bucket=bucket is not None
        )

    def request(self, gpu: Gpu, settings: Settings, bucket: Values | None = None) -> Request:
        """A ``bucket`` has one rival: ATen, and Inductor's code for all sizes after it."""
        problem, values = self.problem_at(bucket), bucket or {}
        has_choices = not (self._targets.isdisjoint(GEMMS) or problem.experts)
        rivals: dict[Rival, Alternative] = {}
        for backend in self._backends(settings, problem, has_choices=has_choices):
            is_untuned = backend == "aten" and not (bucket is None and has_choices)
            if is_untuned or bucket is None or self._is_reduction:
                whole = self._untuned if is_untuned else self._whole_on(backend)
                name = "reduction" if self._is_reduction else f"{backend} + pointwise"
                rivals[Rival(backend, name)] = whole
        sequel = self._sequel if rivals and self.sequel.computes else None

        def compile_rivals() -> None:
            for alternative in (*rivals.values(), *filter(None, [sequel])):
                alternative.compile()

        views, bound = [view_of(node).resized(at(values)) for node in self.operands], None
        runners = {rival: alternative.runner(values) for rival, alternative in rivals.items()}
        # Triton can fuse too, so the bound does not hold for it.
        has_bound = {rival.backend for rival in rivals} - {"cutlass"} == {"aten"}
        has_bound &= has_choices or problem.routing in ("rows", "depth")
        if has_bound and LEVELS[settings.search.level].is_frugal and problem.dtype in ROUNDINGS:
            bound, runner = bound_of(problem, views, needs_kernel=sequel is None and self.has_tail)
            runners[bound] = runner
        device, after = value_of(self.operands[0]).device, sequel.runner(values) if sequel else None
        workload = Workload(problem, gpu, device, views, runners, after, bound)
        share, as_recorded = (
            GraphState.current().shares.of(problem),
            functools.partial(self.recorded, bucket),
        )
        return Request(workload, settings, as_recorded, (), compile_rivals, share)

    def start_rivals(self) -> None:
        """Generates ATen's untuned form, whose Triton kernels the other rivals mostly share."""
        self._untuned.generate()
        if self.sequel.computes:
            self._sequel.generate()

    def _backends(
        self, settings: Settings, problem: Problem, *, has_choices: bool
    ) -> list[Backend]:
        """On which its unfused form competes. Inductor ``has_choices`` only for a dense GEMM."""
        if settings.fuse_epilogues == "always":
            return []
        stock = competitors(settings, problem)
        if has_choices:
            return ["cutlass", *stock]
        if self._is_reduction:
            return ["triton"] if stock else []
        allowed: dict[Backend, object] = {
            "cutlass": {"gather", "scatter"} & {*problem.indices},
            "aten": "aten" in stock and (problem.experts or INT4_GEMM in self._targets),
        }
        return [backend for backend in allowed if allowed[backend]]

    def _whole_on(self, backend: Backend) -> Alternative:
        return Alternative(self.whole({MARK: Pin(backend)}), backend, descends=self._is_reduction)

    @property
    def _is_reduction(self) -> bool:
        """Read from the excerpt, since a record holds no more."""
        return self.problem.is_quantised and self._targets.isdisjoint({*GEMMS, INT4_GEMM})

    @functools.cached_property
    def _targets(self) -> set[object]:
        return {node.target for node in self.whole({}).nodes}

    @functools.cached_property
    def _untuned(self) -> Alternative:
        return Alternative(self.whole({}))

    @functools.cached_property
    def _sequel(self) -> Alternative:
        return Alternative(self.sequel, written=self.written)


def outcome_of(decision: Decision) -> Decision:
    """A fusion's decision as users see it. It has a ``candidate`` if the fused kernel has won."""
    fused = decision.problem.fused_ops if decision.candidate else ()
    return replace(decision, fused=fused, alternatives=decision.finalists)
