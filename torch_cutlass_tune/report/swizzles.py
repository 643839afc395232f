"""What the swizzle did to a kernel's time."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.decision import Measurement
from ..core.settings import Search


@dataclass(frozen=True)
class SwizzleEffect:
    swizzle: int
    baseline: int
    time_ratio: float
    """The median of the time with ``swizzle`` over that with ``baseline``."""
    pairs: int


def swizzle_effects(measured: Iterable[Measurement]) -> tuple[SwizzleEffect, ...]:
    """From candidates that differ in nothing else, since the kernel matters far more."""
    times: defaultdict[object, dict[int, float]] = defaultdict(dict)
    for m in measured:
        times[m.family, m.kernel, m.raster, m.split][m.swizzle] = m.time_us
    siblings = [by_swizzle for by_swizzle in times.values() if len(by_swizzle) > 1]
    counts = Counter(swizzle for by_swizzle in siblings for swizzle in by_swizzle)
    if not counts:
        return ()
    baseline = max(sorted(counts), key=lambda s: (s in Search().swizzles, counts[s]))
    effects = []
    for swizzle in sorted(counts.keys() - {baseline}):
        if ratios := [
            t[swizzle] / t[baseline] for t in siblings if {swizzle, baseline} <= t.keys()
        ]:
            effects.append(SwizzleEffect(swizzle, baseline, statistics.median(ratios), len(ratios)))
    return tuple(effects)
