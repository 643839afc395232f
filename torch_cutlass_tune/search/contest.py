"""The phases of one problem's contest: a screening pass, an output check and a final."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Protocol

from ..decision import Backend, Candidate, Decision, Failure, Finalist, Measurement
from ..problem import Problem
from .verdict import verdict

_FINALISTS: dict[Backend, int] = {"aten": 2, "cutlass": 4, "triton": 2}

# Without these a final proves nothing: a win over a library that failed to run may be a loss.
_NEEDED: dict[Backend, str] = {
    "cutlass": "no CUTLASS candidate worked",
    "aten": "ATen could not be timed",
}


@dataclass(frozen=True)
class Rival:
    """One of stock Inductor's choices."""

    backend: Literal["aten", "triton"]
    name: str

    def __str__(self) -> str:
        return self.name


Contestant = Candidate | Rival


class Bench(Protocol):
    failures: list[Failure]

    def screen(self, contestants: Sequence[Contestant]) -> dict[Contestant, float]:
        """A rough time in microseconds for each contestant that runs."""

    def is_correct(self, candidate: Candidate) -> bool: ...

    def final(self, contestants: Sequence[Contestant]) -> dict[Contestant, tuple[float, float]]:
        """Careful times for each contestant that runs: back to back, and spaced."""


def hold_contest(
    problem: Problem, candidates: Sequence[Candidate], rivals: Sequence[Rival], bench: Bench
) -> Decision:
    """Times exactly the given candidates, which come best-ranked first."""
    contestants: list[Contestant] = [*rivals, *candidates]
    screened = bench.screen(contestants)

    entered: dict[Backend, list[Contestant]] = {backend: [] for backend in _FINALISTS}
    for contestant in sorted(screened, key=screened.__getitem__):
        backend = _backend(contestant)
        if len(entered[backend]) < _FINALISTS[backend] and (
            isinstance(contestant, Rival) or bench.is_correct(contestant)
        ):
            entered[backend].append(contestant)
    # This order breaks near-ties, so it must not depend on any timing.
    in_order = [c for group in entered.values() for c in sorted(group, key=contestants.index)]
    times = bench.final(in_order)
    finalists = {Finalist(_backend(c), str(c), *times[c]): c for c in in_order if c in times}

    failures = tuple(bench.failures)
    for backend, lack in _NEEDED.items():
        names = {str(c) for c in contestants if _backend(c) == backend}
        if names and not any(finalist.backend == backend for finalist in finalists):
            causes = dict.fromkeys(f"{f.kind}: {f.detail}" for f in failures if f.name in names)
            return Decision.skipped(problem, f"{lack}: {'; '.join(causes)}", failures)

    winner, reason = verdict(list(finalists))
    chosen = finalists[winner]
    return Decision(
        problem,
        winner.backend,
        "tuned",
        reason,
        candidate=chosen if isinstance(chosen, Candidate) else None,
        choice=winner.name,
        measured=tuple(
            Measurement(**asdict(c), time_us=screened[c]) for c in candidates if c in screened
        ),
        finalists=tuple(finalists),
        failures=failures,
    )


def _backend(contestant: Contestant) -> Backend:
    return contestant.backend if isinstance(contestant, Rival) else "cutlass"
