"""The one way from a graph to a decision. Static GEMMs, buckets and fusions only make requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.calls import is_tuned
from ..core.decision import Backend, Decision
from ..core.levels import LEVELS
from ..core.problem import Problem
from ..core.settings import Settings
from ..profiler.screen import Checked
from ..profiler.workload import Workload
from ..runtime import library
from ..search.shares import weight_us
from ..store.record import Item
from ..system.journal import warn_once
from . import backends
from .graph_state import GraphState

# Beyond these, Triton's templates have gained under 0.5 us. See docs/performance.md.
_TINY_K, _TINY_US = 256, 4


def competitors(settings: Settings, problem: Problem | None = None) -> list[Backend]:
    """The stock backends that may win against us: for this problem, or else for some size."""
    can_run = problem is None or library.can_run(problem)
    allowed: dict[Backend, bool] = {
        "aten": can_run and backends.wants_aten(),
        "triton": backends.is_max_autotune() and backends.is_listed("TRITON"),
    }
    if problem and leaves_out_triton(settings, problem):
        allowed["triton"] = False
    return [backend for backend in allowed if allowed[backend] and settings.stock_fallback]


def leaves_out_triton(settings: Settings, problem: Problem) -> bool:
    """Whether Triton's templates stay out although they are listed, since they gain little."""
    may_choose = LEVELS[settings.search.level].is_frugal and backends.is_default_list()
    meets_aten = settings.stock_fallback and is_tuned(problem) and library.can_run(problem)
    return may_choose and meets_aten and (problem.k > _TINY_K or weight_us(problem) > _TINY_US)


@dataclass(frozen=True)
class Request:
    workload: Workload
    settings: Settings
    as_recorded: Callable[[], Item] | None = None
    """Describes it for a record, or raises ``ValueError``."""
    stock_choices: Sequence[Any] = ()
    """Inductor's choices among its rivals. Their templates are compiled with the whole graph's."""
    compile_rivals: Callable[[], object] = lambda: None
    """For rivals of another kind."""
    share: float = 1.0
    """Of its graph's GEMM time."""
    is_unseen: bool = False
    """Whether it is for a size that no call has had, and that the user has not listed."""
    checked: Checked = field(default_factory=dict)
    """The requests of a range share it."""


class Contest:
    """Plans and records a request, and starts its builds. ``decision`` does the rest.

    Equal requests of one graph share their tuning, so ask them in the order of their making.
    """

    def __init__(self, request: Request) -> None:
        self.request, self._state = request, GraphState.current()
        workload, settings = request.workload, request.settings
        plan = self._state.plan(workload.problem, workload.gpu, settings)
        if isinstance(plan, str):
            self._tuning, self._refusal = None, plan
            return
        if request.as_recorded:
            try:
                self._state.record(request.as_recorded)
            except ValueError as error:
                warn_once(f"{workload.problem} is recorded only as a GEMM alone: {error}")
        self._tuning = self._state.tuning(request, plan)

    @property
    def is_declined(self) -> bool:
        """Whether it is known already that there will be no winner."""
        if self._tuning is None:
            return True
        return self._tuning.decision is not None and self._tuning.decision.winner is None

    @property
    def has_rivals_to_meet(self) -> bool:
        """Whether it is still undecided, and its runoff will have rivals."""
        is_open = self._tuning is not None and self._tuning.decision is None
        return is_open and bool(self.request.workload.rivals)

    def decision(self) -> Decision:
        if self._tuning is None:
            return Decision.skipped(self.request.workload.problem, self._refusal)
        return self._tuning.finish(self._compile_rivals)

    def _compile_rivals(self) -> None:
        if self.request.stock_choices:
            self._state.templates.compile(self.request.settings)
        self.request.compile_rivals()
