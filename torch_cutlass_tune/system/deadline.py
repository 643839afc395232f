"""The time limits: one for each problem, and one for all the tuning of this process."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import journal

PER_PROBLEM, PER_PROCESS = "cutlass_tune_time_limit_s", "cutlass_tune_total_time_limit_s"

_spent_s = 0.0  # as stats().tuning_seconds, but never reset
_open_blocks, _counted_to = 0, 0.0


@dataclass(frozen=True)
class Deadline:
    end: float
    setting: str
    """The limit that set it."""

    @classmethod
    def starting_now(cls, limit_s: float | None, total_limit_s: float | None) -> Deadline:
        _count(0)
        own = math.inf if limit_s is None else limit_s
        total = math.inf if total_limit_s is None else total_limit_s - _spent_s
        return cls(time.monotonic() + min(own, total), PER_PROBLEM if own <= total else PER_PROCESS)

    @property
    def left_s(self) -> float:
        return max(0.0, self.end - time.monotonic())

    def reserving(self, seconds: float) -> Deadline:
        """An earlier deadline, which leaves that long, or half of the time, for what follows."""
        return replace(self, end=self.end - min(seconds, self.left_s / 2))


@contextlib.contextmanager
def spending() -> Iterator[None]:
    """Counts the block as tuning time. Time in several such blocks at once counts once."""
    _count(+1)
    try:
        yield
    finally:
        _count(-1)


def _count(blocks: int) -> None:
    global _spent_s, _open_blocks, _counted_to
    now = time.monotonic()
    seconds = now - _counted_to if _open_blocks else 0.0
    _spent_s, _open_blocks, _counted_to = _spent_s + seconds, _open_blocks + blocks, now
    journal.count(tuning_seconds=seconds)
