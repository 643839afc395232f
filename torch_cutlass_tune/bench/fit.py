"""Fits the cost model's rates to a sweep of the ``cute`` family. Needs SciPy, and no GPU.

Run as ``python -m torch_cutlass_tune.bench.fit FILE.json.gz``, and copy what it prints into
``Rates`` in kernels/cost.py.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

from ..kernels import cost
from ..kernels.cute.kernel import Kernel
from ..problem import Gpu
from . import sweep

# The shipped rates, roughly. So a fit may keep a trace of the shapes that those have seen.
_START = cost.Rates(0.6, 1, 0.005, 0.5, 500, 1, 0.05, 2000, 500, 3e-4, 0.5, 0.03, 1e-5)
_PULL_TO_START = 0.01  # settles the rates that a sweep says little about


def fit(gpu: Gpu, sweeps: sweep.Sweeps) -> cost.Rates:
    """Least squares on the logarithm of the time, weighted towards each problem's fastest."""
    from scipy.optimize import least_squares

    kernels = {c.kernel: Kernel.parse(c.kernel) for times in sweeps.values() for c in times}

    def rates_at(logarithms: Sequence[float]) -> cost.Rates:
        return cost.Rates(
            *(r * math.exp(x) for r, x in zip(astuple(_START), logarithms, strict=True))
        )

    def residuals(logarithms: Sequence[float]) -> list[float]:
        rates = rates_at(logarithms)
        found = [_PULL_TO_START * x for x in logarithms]
        for problem, times in sweeps.items():
            best = min(times.values())
            weights = [(best / time) ** 4 for time in times.values()]
            errors = []
            for c, time in times.items():
                kernel = kernels[c.kernel]
                estimate = cost.estimate_us(
                    kernel, kernel.stages, c.swizzle, c.raster, problem, gpu, rates
                )
                errors.append(math.log(estimate / time))
            # An error that all of a problem's candidates share does not change their order.
            shared = 0.8 * statistics.fmean(errors, weights)
            scale = math.hypot(*weights)
            found += [w * (e - shared) / scale for w, e in zip(weights, errors, strict=True)]
        return found

    return rates_at(least_squares(residuals, [0.0] * len(astuple(_START))).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    for name, rate in asdict(fit(*sweep.load(parser.parse_args().file))).items():
        print(f"{name}: float = {rate:.3g}")


if __name__ == "__main__":
    main()
