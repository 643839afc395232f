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
    drift = _drift(list(series.values()))
    return {key: _divided(times, drift) for key, times in series.items()}


def standard_error(key: Key, series: Mapping[Key, Sequence[float]]) -> float:
    """Of one's median. The drift is the others' alone, or it would take up some of this noise."""
    steady = _divided(series[key], _drift([series[other] for other in series if other != key]))
    deviation = median(abs(time - median(steady)) for time in steady)
    return 1.86 * deviation / len(steady) ** 0.5  # if the noise is normal


def _drift(series: Sequence[Sequence[float]]) -> list[float]:
    relative = [[time / median(times) for time in times] for times in series]
    return [median(in_round) for in_round in zip(*relative, strict=True)]


def _divided(times: Sequence[float], drift: Sequence[float]) -> list[float]:
    return [time / factor for time, factor in zip(times, drift, strict=True)]
