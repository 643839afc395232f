"""Finds the finalists: probes and ranked batches, then refinement around the leader.

The card throttles, so times from different batches do not compare. The leaders are therefore timed
again within each batch, and the best of that batch lead from then on.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from ..core.decision import Candidate, Decision, Failure, Measurement, Phase
from . import geometry
from .plan import SearchPlan

MAX_REPLACEMENTS = 4
"""How many failed candidates are made up for. Any more use up their place under the cap."""

_BATCH = 8
_NOISE = 0.02


class Screen(Protocol):
    def prepare(self, candidates: Iterable[Candidate]) -> None:
        """These may be timed soon."""

    def time(self, candidates: Sequence[Candidate]) -> Mapping[Candidate, float | Failure]:
        """Rough, interleaved microseconds for each that runs and is correct.

        Those for which no time was left are missing.
        """


@dataclass
class Findings:
    leaders: list[Candidate] = field(default_factory=list)
    """Fastest first."""
    measured: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    cut_short: bool = False
    """Whether the time ran out."""


def explore(
    plan: SearchPlan, screen: Screen, unfinished: Decision | None = None, limit_us: float = 0.0
) -> Findings:
    """It goes on from an ``unfinished`` search, whose candidates count against the cap.

    It ends early if the leader comes within noise of ``limit_us``, the best that the card allows.
    """
    exploration = _Exploration(plan, screen, limit_us)
    if unfinished is not None:
        exploration.resume(unfinished)
    return exploration.run()


class _Exploration:
    def __init__(self, plan: SearchPlan, screen: Screen, limit_us: float) -> None:
        self._good_enough_us = limit_us * (1 + _NOISE)
        self._plan = plan
        self._screen = screen
        self._found = Findings()
        self._tried: set[Candidate] = set()
        self._unbuilt: set[str] = set()
        self._rounds_left = plan.search.max_refine_iters if plan.kept_for_refinement else 0

    def resume(self, earlier: Decision) -> None:
        found, by_name = self._found, {str(candidate): candidate for candidate in self._plan.ranked}
        found.measured += earlier.measured
        found.failures += [failure for failure in earlier.failures if failure.name in by_name]
        fastest = sorted(earlier.finalists, key=lambda finalist: finalist.time_us)
        found.leaders += [by_name[f.name] for f in fastest if f.name in by_name]
        self._tried |= {measurement.candidate for measurement in found.measured}
        self._tried |= {by_name[failure.name] for failure in found.failures}

    def run(self) -> Findings:
        self._screen.prepare(self._plan.first_builds)
        while not self._found.cut_short and (batch := self._next_batch()):
            if self._time(batch) <= self._good_enough_us:
                break
            # Only a guess, until the ranked batches end, but it is built while they are timed.
            self._screen.prepare(self._neighbours())
        return self._found

    @property
    def _room(self) -> int:
        places = len(self._plan.opening)
        used = max(len(self._found.measured), len(self._tried) - MAX_REPLACEMENTS)
        return max(0, places - used)  # a search that is resumed may have had more places

    def _next_batch(self) -> dict[Candidate, Phase]:
        plan, room = self._plan, self._room
        if room > plan.kept_for_refinement:
            room -= plan.kept_for_refinement
        elif near := self._neighbours():
            places = -(-room // self._rounds_left)  # an even share of those that are left
            self._rounds_left -= 1
            return dict.fromkeys(near[:places], "refinement")
        in_order = [*plan.certain, *plan.opening, *plan.within_reach, *plan.ranked]
        waiting = self._untried(dict.fromkeys(in_order))
        return {c: plan.opening.get(c, "ranked") for c in waiting[: min(room, _BATCH)]}

    def _neighbours(self) -> list[Candidate]:
        """Those that refinement will time if the leader stays."""
        if not (self._rounds_left and self._found.leaders):
            return []
        near = geometry.neighbours(self._found.leaders[0], self._plan.within_reach)
        return self._untried(near)[: min(self._room, self._plan.kept_for_refinement)]

    def _untried(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [c for c in candidates if c not in self._tried and c.kernel not in self._unbuilt]

    def _time(self, batch: dict[Candidate, Phase]) -> float:
        """Returns the best time."""
        found = self._found
        entered = [*found.leaders, *batch]
        results = self._screen.time(entered)
        self._tried.update(batch)

        times = {}
        for candidate, result in results.items():
            if isinstance(result, Failure):
                found.failures.append(result)
                if result.kind in ("build", "rejected"):
                    self._unbuilt.add(candidate.kernel)
            else:
                times[candidate] = result
        found.measured += [
            Measurement(**asdict(candidate), time_us=times[candidate], phase=phase)
            for candidate, phase in batch.items()
            if candidate in times
        ]
        found.cut_short = len(results) < len(entered)
        fastest = sorted(times, key=lambda c: (times[c], self._plan.ranked.index(c)))
        not_timed_again = [leader for leader in found.leaders if leader not in results]
        found.leaders = [*not_timed_again, *fastest][: self._plan.finalists]
        return min(times.values(), default=math.inf)
