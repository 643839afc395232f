"""Sets the search's leaders against stock Inductor's choices. Only these new times decide."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..core.decision import Backend, Candidate, Decision, Failure, Finalist
from ..core.levels import LEVELS
from .drift import standard_error, without_drift
from .explore import Findings
from .plan import SearchPlan
from .verdict import is_close, is_decided, launches_at_stake, verdict

RIVALS_PER_BACKEND = 2
MAX_PASSES = 3
_FIRST_LOOK, _OF_A_SURVEY = 5, 3  # rounds, after which a frugal runoff ends if it is decided

# Without these a runoff proves nothing: a win over a library that failed to run may be a loss.
_NEEDED: dict[Backend, str] = {
    "cutlass": "no CUTLASS candidate worked",
    "aten": "ATen could not be timed",
}


@dataclass(frozen=True)
class Rival:
    """One of stock Inductor's choices, or against a fused kernel, a whole alternative to it."""

    backend: Backend
    name: str

    def __str__(self) -> str:
        return self.name


Contestant = Candidate | Rival


@dataclass(frozen=True)
class Samples:
    """Microseconds per launch, one for each round."""

    back_to_back: list[float] = field(default_factory=list)
    spaced: list[float] = field(default_factory=list)

    def __add__(self, more: Samples) -> Samples:
        return Samples(self.back_to_back + more.back_to_back, self.spaced + more.spaced)


class Bench(Protocol):
    def screen(self, contestants: Sequence[Contestant]) -> Mapping[Contestant, float | Failure]:
        """Rough, interleaved microseconds."""

    def final(
        self, contestants: Sequence[Contestant], rounds: int
    ) -> Mapping[Contestant, Samples | Failure]:
        """One careful, interleaved pass."""

    def host(self, contestants: Sequence[Contestant]) -> Mapping[Contestant, float]:
        """Microseconds that the host takes for one launch."""


def decide(
    plan: SearchPlan,
    found: Findings,
    rivals: Sequence[Rival],
    bench: Bench,
    has_time: Callable[[], bool] = lambda: True,
) -> Decision:
    failures = list(found.failures)
    finalists: dict[Finalist, Contestant] = {}
    if found.leaders:
        entered = _line_up(plan, found.leaders, rivals, bench, failures)
        finalists = _race(plan, entered, bench, failures, has_time)

    contestants: list[Contestant] = [*plan.ranked, *rivals]
    for backend, lack in _NEEDED.items():
        names = {str(c) for c in contestants if _backend(c) == backend}
        if names and not any(finalist.backend == backend for finalist in finalists):
            causes = dict.fromkeys(f"{f.kind}: {f.detail}" for f in failures if f.name in names)
            return Decision.skipped(plan.problem, f"{lack}: {'; '.join(causes)}", tuple(failures))

    winner, reason = verdict(list(finalists))
    chosen = finalists[winner]
    at_stake = [finalists[finalist] for finalist in launches_at_stake(winner, list(finalists))]
    # A bucket that goes to ATen costs the host our dispatch too, so a survey has nothing to save.
    host_us = bench.host(at_stake) if at_stake and not plan.is_survey else {}
    return Decision(
        plan.problem,
        winner.backend,
        "tuned",
        reason,
        candidate=chosen if isinstance(chosen, Candidate) else None,
        choice=winner.name,
        measured=tuple(found.measured),
        finalists=tuple(replace(f, host_us=host_us.get(c, 0.0)) for f, c in finalists.items()),
        failures=tuple(failures),
        budget=plan.budget,
    )


def _line_up(
    plan: SearchPlan,
    leaders: Sequence[Candidate],
    rivals: Sequence[Rival],
    bench: Bench,
    failures: list[Failure],
) -> list[Contestant]:
    """The order breaks near-ties, so it must not depend on any timing."""
    library = [rival for rival in rivals if rival.backend == "aten"]
    templates = [rival for rival in rivals if rival.backend != "aten"]
    if not plan.search.runoff:
        return [*library, leaders[0], *templates]
    return [
        *_fastest(library, bench, failures),
        *sorted(leaders, key=plan.ranked.index),
        *_fastest(templates, bench, failures),
    ]


def _fastest(rivals: list[Rival], bench: Bench, failures: list[Failure]) -> list[Rival]:
    if len(rivals) <= RIVALS_PER_BACKEND:
        return rivals
    results = bench.screen(rivals)
    failures += [result for result in results.values() if isinstance(result, Failure)]
    times = {rival: time for rival, time in results.items() if not isinstance(time, Failure)}
    fastest = sorted(times, key=times.__getitem__)[:RIVALS_PER_BACKEND]
    return [rival for rival in rivals if rival in fastest]


def _race(
    plan: SearchPlan,
    entered: list[Contestant],
    bench: Bench,
    failures: list[Failure],
    has_time: Callable[[], bool],
) -> dict[Finalist, Contestant]:
    """A runoff gets further passes while noise could decide whether the library stays."""
    level = LEVELS[plan.search.level]
    passes = [level.rounds] * (MAX_PASSES if plan.search.runoff and not plan.is_survey else 1)
    if has_first_look := level.is_frugal and plan.search.runoff:
        first = _OF_A_SURVEY if plan.is_survey else _FIRST_LOOK
        passes[:1] = first, level.rounds - first
    samples = {contestant: Samples() for contestant in entered}
    for number, rounds in enumerate(passes):
        for contestant, result in bench.final(list(samples), rounds).items():
            if isinstance(result, Failure):
                failures.append(result)
                del samples[contestant]
            else:
                samples[contestant] += result
        finalists = _summarise(samples)
        if has_first_look and number == 0:
            is_clear = plan.is_survey and not is_close(list(finalists))
            if is_clear or is_decided(list(finalists)):
                break
        elif not (is_close(list(finalists)) and has_time()):
            break
    return finalists


def _summarise(samples: Mapping[Contestant, Samples]) -> dict[Finalist, Contestant]:
    median = statistics.median
    series = {(c, False): s.back_to_back for c, s in samples.items()}
    series |= {(c, True): s.spaced for c, s in samples.items()}
    steady = without_drift(series)
    return {
        Finalist(
            _backend(c),
            str(c),
            median(steady[c, False]),
            median(steady[c, True]),
            standard_error((c, False), series),
        ): c
        for c in samples
    }


def _backend(contestant: Contestant) -> Backend:
    return contestant.backend if isinstance(contestant, Rival) else "cutlass"
