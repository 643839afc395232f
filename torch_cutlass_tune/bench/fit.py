"""Fits the cost model's rates to a sweep of the ``cute`` family. Needs SciPy, and no GPU.

Run as ``python -m torch_cutlass_tune.bench.fit FILE.json.gz``, and copy what it prints into
each module. A sweep of linear layers gives the rates, and a varied one their surcharges. Each fit
is made beside the current values of those before it, so run it again after changing those.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TypeVar

from ..core.decision import Candidate
from ..core.problem import Gpu, Problem
from ..kernels import cost, tiling_of
from ..kernels.cute import kernel_named, surcharges
from ..kernels.cute.persistent import stream_k
from ..kernels.cute.persistent.kernel import PersistentKernel
from ..kernels.cute.swapped import cost as swapped_cost
from ..kernels.cute.swapped.kernel import SwappedKernel
from . import sweep

# The first two are the shipped rates, roughly. So a fit may keep a trace of the shapes that those
# have seen.
_START = cost.Rates(0.6, 1, 0.005, 0.5, 500, 1, 0.05, 2000, 500, 3e-4, 0.5, 0.03, 1e-5, 2)
_SWAPPED_START = swapped_cost.SwappedRates(0.6, 1, 0.02, 500, 3e-4, 3e-3, 1500, 500, 200, 0.1, 500)
_SURCHARGES_START = surcharges.Surcharges(0.5, 100, 0.003, 0.02, 1, 500, 100, 0.003, 0.1)
_PULL_TO_START = 0.01  # settles the rates that a sweep says little about


Rates = TypeVar("Rates", cost.Rates, swapped_cost.SwappedRates, surcharges.Surcharges)


def fit(gpu: Gpu, sweeps: sweep.Sweeps) -> cost.Rates:
    """The persistent kernels' rates. It leaves ``last_stores`` as it is shipped."""
    persistent = {
        problem: {
            c: time for c, time in times.items() if isinstance(tiling_of(c), PersistentKernel)
        }
        for problem, times in sweeps.items()
    }

    def estimate(c: Candidate, problem: Problem, rates: cost.Rates) -> float:
        return _persistent_us(c, problem, gpu, replace(rates, last_stores=_START.last_stores))

    return _fitted(_START, persistent, estimate)


def fit_swapped(
    gpu: Gpu, sweeps: sweep.Sweeps, persistent: cost.Rates
) -> swapped_cost.SwappedRates:
    """So that they rank well among the persistent kernels, which have the given rates."""
    known = functools.cache(lambda c, problem: _persistent_us(c, problem, gpu, persistent))

    def estimate(c: Candidate, problem: Problem, rates: swapped_cost.SwappedRates) -> float:
        if isinstance(kernel := tiling_of(c), SwappedKernel):
            return swapped_cost.estimate_us(kernel, c.split, problem, gpu, rates)
        return known(c, problem)

    mixed = {
        problem: times
        for problem, times in sweeps.items()
        if any(isinstance(tiling_of(c), SwappedKernel) for c in times)
    }
    return _fitted(_SWAPPED_START, mixed, estimate, forgiven=1)


def fit_surcharges(gpu: Gpu, sweeps: sweep.Sweeps) -> surcharges.Surcharges:
    kernel_of = functools.cache(kernel_named)

    def estimate(c: Candidate, problem: Problem, extra: surcharges.Surcharges) -> float:
        if isinstance(kernel := kernel_of(c.kernel, problem), SwappedKernel):
            rates = surcharges.swapped_rates(kernel, c.split, extra)
            return swapped_cost.estimate_us(kernel, c.split, problem, gpu, rates)
        return _persistent_us(c, problem, gpu, surcharges.persistent_rates(kernel, problem, extra))

    return _fitted(_SURCHARGES_START, sweeps, estimate)


def _persistent_us(c: Candidate, problem: Problem, gpu: Gpu, rates: cost.Rates) -> float:
    kernel = tiling_of(c)
    assert isinstance(kernel, PersistentKernel)
    if kernel.is_stream_k:
        return stream_k.estimate_us(stream_k.Cut.of(kernel, problem, c.split), problem, gpu, rates)
    wide = problem.widened
    return cost.estimate_us(kernel, kernel.stages, c.swizzle, c.raster, wide, gpu, rates)


def _fitted(
    start: Rates,
    sweeps: sweep.Sweeps,
    estimate: Callable[[Candidate, Problem, Rates], float],
    forgiven: float = 0.8,
) -> Rates:
    """Least squares on the logarithm of the time, weighted towards each problem's fastest."""
    from scipy.optimize import least_squares

    def rates_at(logarithms: Sequence[float]) -> Rates:
        pairs = zip(astuple(start), logarithms, strict=True)
        return type(start)(*(rate * math.exp(x) for rate, x in pairs))

    def residuals(logarithms: Sequence[float]) -> list[float]:
        rates = rates_at(logarithms)
        found = [_PULL_TO_START * x for x in logarithms]
        for problem, times in sweeps.items():
            best = min(times.values())
            weights = [(best / time) ** 4 for time in times.values()]
            errors = [math.log(estimate(c, problem, rates) / time) for c, time in times.items()]
            # An error that all of a problem's candidates share does not change their order.
            shared = forgiven * statistics.fmean(errors, weights)
            scale = math.hypot(*weights)
            found += [w * (e - shared) / scale for w, e in zip(weights, errors, strict=True)]
        return found

    return rates_at(least_squares(residuals, [0.0] * len(astuple(start))).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    gpu, sweeps = sweep.load(parser.parse_args().file)
    if any(problem.epilogue for problem in sweeps):
        fits = {"kernels/cute/surcharges.py": asdict(fit_surcharges(gpu, sweeps))}
    else:
        fits = {
            "kernels/cost.py": asdict(fit(gpu, sweeps)),
            "kernels/cute/swapped/cost.py": asdict(fit_swapped(gpu, sweeps, cost.RATES)),
        }
    for module, rates in fits.items():
        print(f"# {module}", *(f"{name}: float = {x:.3g}" for name, x in rates.items()), sep="\n")


if __name__ == "__main__":
    main()
