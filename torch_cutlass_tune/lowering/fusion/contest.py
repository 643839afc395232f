"""One region's contest: its fused kernel against the GEMM with a pointwise kernel after it."""

from __future__ import annotations

from dataclasses import replace

from ... import library
from ...decision import Backend, Decision
from ...problem import Gpu, Problem
from ...profiler.arena import FACTORS, Arena
from ...search.runoff import Rival
from ...settings import Settings
from .. import backends, describe
from ..ledger import Ledger
from ..pins import MARK, Pin
from .alternatives import Alternative, view_of
from .extract import Surroundings
from .flow import Flow, value_of
from .regions import Region


class Contest:
    """Its builds start at once, and ``outcome`` does the rest."""

    def __init__(self, region: Region, flow: Flow, gpu: Gpu, settings: Settings) -> None:
        self.region, self.gpu = region, gpu
        around = Surroundings(region, flow)
        self._problem = region.traced_problem(around.description)
        ledger = Ledger.current()
        plan = ledger.plan(self._problem, gpu, settings)
        if isinstance(plan, str):
            self._tuning = None
            self._refusal = plan
            return

        rivals = {
            Rival(backend, f"{backend} + pointwise"): Alternative(
                around.whole({MARK: Pin(backend)}), backend
            )
            for backend in _rival_backends(self._problem, settings)
        }
        has_sequel = bool(rivals) and around.sequel.computes
        sequel = Alternative(around.sequel, written=region.written) if has_sequel else None
        self._alternatives = [*rivals.values(), *filter(None, [sequel])]

        roles = list(FACTORS[: 1 + self._problem.products])
        roles += [f"side {index}" for index in range(len(region.sides))]
        arena = Arena(
            self._problem,
            gpu,
            value_of(region.inputs[0]).device,
            dict(zip(roles, map(view_of, region.inputs), strict=True)),
            {rival: alternative.runner for rival, alternative in rivals.items()},
            sequel.runner if sequel else None,
        )
        self._tuning, _ = ledger.tuning(arena, plan, settings, [])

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
