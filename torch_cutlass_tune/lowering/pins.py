"""How the contest of a GEMM together with the work after it binds the GEMM's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..core.decision import Backend, Candidate, Decision, Finalist

MARK = "cutlass_tune_pin"
"""The key of a ``Pin`` in the metadata of a GEMM's node."""


@dataclass(frozen=True)
class Pin:
    backend: Backend | None = None
    """Whose fastest kernel is to run the GEMM."""
    contest: Decision | None = None
    """That a fused kernel has lost, or could not enter."""

    def applied_to(
        self, alone: Decision, usable: Callable[[], Mapping[Finalist, Candidate | None]]
    ) -> Decision:
        """``alone`` is the decision for the GEMM by itself, and ``usable`` gives its finalists."""
        decision = self._narrowed(alone, usable)
        if (contest := self.contest) is None:
            return decision
        ops = ", ".join(contest.problem.fused_ops)
        if contest.winner is None:
            reason = f"{alone.reason}; not fused with {ops}: {contest.reason}"
        else:
            reason = f"not fused with {ops}, as {contest.choice} won: {contest.reason}"
            reason += f"; the GEMM alone went to {alone.winner or 'stock'}: {alone.reason}"
        failures = (*alone.failures, *contest.failures)
        return replace(decision, reason=reason, alternatives=contest.finalists, failures=failures)

    def _narrowed(
        self, alone: Decision, usable: Callable[[], Mapping[Finalist, Candidate | None]]
    ) -> Decision:
        if self.backend in (None, alone.winner):
            return alone
        own = {f: ours for f, ours in usable().items() if f.backend == self.backend}
        if not own:
            return alone
        best = min(own, key=lambda finalist: finalist.time_us + finalist.spaced_time_us)
        return replace(alone, winner=self.backend, candidate=own[best], choice=best.name)
