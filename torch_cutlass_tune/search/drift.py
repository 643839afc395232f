"""Takes out of interleaved times what all contestants share in a round."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from statistics import median
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def without_drift(series: Mapping[Key, Sequence[float]]) -> dict[Key, list[float]]:
    """Each has one time for each round.

    Under load the card's clock moves in steps of up to 15%. If a step falls halfway through the
    rounds, the plain medians of two equal kernels can come from either side of it.
    """
    relative = [[time / median(times) for time in times] for times in series.values()]
    drift = [median(in_round) for in_round in zip(*relative, strict=True)]
    return {
        key: [time / factor for time, factor in zip(times, drift, strict=True)]
        for key, times in series.items()
    }
