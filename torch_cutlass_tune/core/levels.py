"""What each value of ``cutlass_tune_level`` does, as one table."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Level:
    budget: int | None
    """Candidates timed per problem while ``cutlass_max_profiling_configs`` is ``None``."""
    all_families: bool
    finalists: int
    rounds: int
    """Samples of each finalist in one pass of the runoff."""
    time_limit_s: float | None
    slow_time_limit_s: float | None
    """In its place when a family in the race takes a minute to build a kernel."""
    is_frugal: bool = False
    """Whether it leaves out work that is unlikely to change the result."""


DEFAULT_LEVEL = 2

_BALANCED = Level(24, False, finalists=4, rounds=11, time_limit_s=60, slow_time_limit_s=900)

LEVELS = {
    0: _BALANCED,  # it times nothing, but `cutlass-tune build` still needs to know what to build
    1: Level(6, False, 2, rounds=7, time_limit_s=30, slow_time_limit_s=450, is_frugal=True),
    2: replace(_BALANCED, is_frugal=True),
    3: Level(64, True, finalists=6, rounds=21, time_limit_s=300, slow_time_limit_s=1800),
    4: Level(None, True, finalists=8, rounds=31, time_limit_s=None, slow_time_limit_s=None),
}
