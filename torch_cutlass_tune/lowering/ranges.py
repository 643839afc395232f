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

# Training seldom has fewer rows, and a kernel for so many takes about as long as one for fewer.
_LEAST_IN_TRAINING = 64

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
        self, decisions: Decisions, call: Call | None = None, *, allows_aten: bool = True
    ) -> Table:
        """If it ``allows_aten``, that may take sizes between two buckets which it has not won."""
        buckets: list[Bucket] = []
        for limit in sorted(decisions):
            own = decisions[limit]
            for end, chosen in [*self._gaps(decisions, limit, allows_aten), (limit, own)]:
                if chosen is None:
                    bucket = Bucket(own.problem, None, limit=end)
                else:
                    bucket = Bucket(chosen.problem, chosen.candidate, chosen.built_by, end)
                if buckets and self._outcome(buckets[-1]) == self._outcome(bucket):
                    buckets.pop()
                buckets.append(bucket)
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

    def _gaps(self, decisions: Decisions, limit: int, allows_aten: bool) -> list[gaps.Stretch]:
        """The first sizes of that bucket, if another than its winner should run some of them."""
        if self.is_listed:
            return []
        own, below = decisions[limit], sorted(x for x in decisions if x < limit)
        alike = [x for x in below if self._other_sizes(decisions[x]) == self._other_sizes(own)]
        smaller = [decisions[x] for x in alike] if alike[-1:] == below[-1:] else []
        gpu = self.requests[limit].workload.gpu
        found = gaps.stretches(smaller, own, str(self.axis), gpu, allows_aten=allows_aten)
        return [stretch for stretch in found if stretch[0] > below[-1]]

    def _other_sizes(self, tuned: Decision | Bucket) -> list[int]:
        return [getattr(tuned.problem, axis) for axis in AXES if axis != self.axis]

    def _outcome(self, tuned: Decision | Bucket) -> object:
        return tuned.candidate, tuned.built_by, self._other_sizes(tuned)

    def _runs(self, decisions: Decisions) -> list[list[int]]:
        """The limits of neighbours that have one winner, and differ in no other size."""

        def outcome(limit: int) -> object:
            return decisions[limit].winner, self._outcome(decisions[limit])

        return [list(run) for _, run in itertools.groupby(sorted(decisions), outcome)]


def _requests(
    shapes: Shapes, settings: Settings, request_at: Callable[[Values], Request]
) -> dict[int, Request]:
    """Those that the example's size adds are left out where other runs could not match them."""
    limits = settings.buckets
    if limits == Settings.buckets and GraphState.current().is_training:
        limits = tuple(limit for limit in limits if limit >= _LEAST_IN_TRAINING)
    every, usual = GraphState.current().buckets(shapes, limits)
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
