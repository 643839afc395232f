"""The contests of one GEMM or fusion: one for each bucket of its sizes, or just one if static."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..core.calls import Call
from ..core.decision import Decision
from ..core.settings import Settings
from ..profiler import progress
from ..profiler.screen import Checked
from ..runtime.table import AXES, FILLS_THE_GPU, Bucket, Table
from ..search import gaps
from ..store import recall
from ..tuning import ranks, recheck
from .buckets import Shapes
from .contest import Contest, Request
from .graph_state import GraphState
from .symbols import Values, at, size_at

Decisions = Mapping[int, Decision]
"""By limit, in the order of a range's requests."""


@dataclass(frozen=True)
class Range:
    requests: Mapping[int, Request]
    """By their buckets' limits: the example's first, and then outwards."""
    axis: str | None = None
    is_listed: bool = False
    """Whether the user has named the buckets."""

    @classmethod
    def static(cls, request: Request) -> Range:
        return cls({0: request})

    @classmethod
    def dynamic(
        cls, shapes: Shapes, settings: Settings, request_at: Callable[[Values], Request]
    ) -> Range:
        state = GraphState.current()
        requests = _requests(shapes, settings, request_at)
        example = max(1, size_at(shapes.size, shapes.example))
        outwards = sorted(requests, key=lambda limit: abs(math.log(limit / example)))
        is_listed = settings.buckets != Settings.buckets
        share = state.shares.of(shapes.problem.resized(at()))
        checked: Checked = {}
        weighed = {x: replace(requests[x], share=share, checked=checked) for x in outwards}
        for limit in () if is_listed else outwards[1:]:
            weighed[limit] = replace(weighed[limit], is_unseen=True)
        return cls(weighed, shapes.axis, is_listed)

    def stored(self) -> Iterator[Request]:
        return filter(_is_stored, self.requests.values())

    def decisions(self) -> Decisions:
        """All builds start before the first contest does."""
        contests = {limit: Contest(request) for limit, request in self.requests.items()}
        with progress.bar(GraphState.current().steps_left):
            return {limit: contest.decision() for limit, contest in contests.items()}

    def table(
        self, decisions: Decisions, call: Call | None = None, *, has_gaps: bool = True
    ) -> Table:
        """If it ``has_gaps``, ATen takes the sizes between buckets at which it should be faster."""
        lost = self._gaps(decisions) if has_gaps and not self.is_listed else {}
        buckets = []
        for run in self._runs(decisions):
            last = decisions[run[-1]]
            ours = Bucket(last.problem, last.candidate, last.built_by, run[-1])
            for start, end in filter(None, map(lost.get, run)):
                buckets += [replace(ours, limit=start), Bucket(last.problem, None, limit=end)]
            buckets.append(ours)
        has_library = any(request.workload.rivals for request in self.requests.values())
        return Table(tuple(buckets), self.axis, call, has_library)

    def listed(self, decisions: Decisions) -> Iterator[Decision]:
        """For ``decisions()``. Of the default buckets, a run has the one nearest the example."""
        if self.axis is None:
            yield from decisions.values()
            return
        name = self.axis.upper() if len(self.axis) == 1 else f"a {self.axis}"
        for run in [[x] for x in sorted(decisions)] if self.is_listed else self._runs(decisions):
            decision = decisions[min(run, key=list(decisions).index)]
            yield replace(decision, reason=f"for {name} up to {run[-1]}: {decision.reason}")

    def _gaps(self, decisions: Decisions) -> dict[int, tuple[int, int] | None]:
        """By each bucket's limit, the sizes in that bucket that should go to ATen."""
        gpu, found = next(iter(self.requests.values())).workload.gpu, {}
        for below, limit in itertools.pairwise(sorted(decisions)):
            pair = decisions[below], decisions[limit]
            is_alike = self._other_sizes(pair[0]) == self._other_sizes(pair[1])
            gap = gaps.gap(*pair, str(self.axis), gpu) if is_alike else None
            found[limit] = (max(gap[0], below), gap[1]) if gap and gap[1] > below else None
        return found

    def _other_sizes(self, decision: Decision) -> list[int]:
        return [getattr(decision.problem, axis) for axis in AXES if axis != self.axis]

    def _runs(self, decisions: Decisions) -> list[list[int]]:
        """The limits of neighbours that have one winner, and differ in no other size."""

        def outcome(limit: int) -> object:
            decision = decisions[limit]
            others = self._other_sizes(decision)
            return decision.winner, decision.candidate, decision.built_by, others

        return [list(run) for _, run in itertools.groupby(sorted(decisions), outcome)]


def _requests(
    shapes: Shapes, settings: Settings, request_at: Callable[[Values], Request]
) -> dict[int, Request]:
    """Those that the example's size adds are left out where other runs could not match them."""
    every, usual = GraphState.current().buckets(shapes, settings.buckets)
    added = every.keys() - usual.keys()
    is_needed = not added or max(usual, default=0) < min(size_at(shapes.size), FILLS_THE_GPU)
    if not is_needed and not ranks.is_in_job():
        GraphState.current().is_for_ranks = False
        is_needed = bool(settings.record_file) or not settings.why_not_tuning
        if not is_needed:
            stored = {x: every[x] for x in added if _is_stored(request_at(every[x]))}
            usual = {**usual, **stored}
    return {limit: request_at(values) for limit, values in (every if is_needed else usual).items()}


def _is_stored(request: Request) -> bool:
    workload = request.workload
    contest = (workload.problem, workload.gpu, list(workload.rivals), request.settings)
    return bool(recall.is_stored(*contest) or recheck.due(*contest))
