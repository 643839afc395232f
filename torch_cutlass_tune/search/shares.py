"""How much of a graph's GEMM time each of its problems takes, by estimate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..core.problem import ELEMENT_BYTES, Problem

_OPERATIONS_PER_US, _BYTES_PER_US = 6e8, 3e6  # of a good 16-bit kernel on Hopper
_WIDEST = 8  # bytes, taken for a dtype that is not tuned


def busy_us(operations: float, bytes_moved: float) -> float:
    """About how long a good kernel works, not counting its launch."""
    return max(operations / _OPERATIONS_PER_US, bytes_moved / _BYTES_PER_US)


def weight_us(problem: Problem) -> float:
    """Of its products alone. A launch is left out, since no choice of kernel saves it."""
    wide, size = problem.widened, ELEMENT_BYTES.get(problem.dtype, _WIDEST)
    of_a = (1 if problem.routing == "depth" else wide.batch) * wide.m * wide.k
    elements = of_a + wide.weights_read * wide.k * wide.n + wide.batch * wide.m * wide.n
    return busy_us(size * problem.multiplications, size * elements)


class Shares:
    def __init__(self) -> None:
        self._total_us = 0.0
        self._by_problem: defaultdict[Problem, float] = defaultdict(float)
        self._by_size: defaultdict[object, float] = defaultdict(float)

    def __len__(self) -> int:
        return len(self._by_problem)

    def add(self, problem: Problem, gemms: Sequence[Problem] = ()) -> None:
        """One occurrence. A fused problem names the ``gemms`` that run if it loses."""
        self._total_us += weight_us(problem)
        self._by_problem[problem] += weight_us(problem)
        for gemm in gemms or [problem]:
            self._by_size[_size(gemm)] += weight_us(gemm)

    def of(self, problem: Problem) -> float:
        """One that was not added counts as all of its size: Inductor may have changed a stride."""
        own_us = self._by_problem.get(problem) or self._by_size.get(_size(problem))
        if own_us is None:
            return weight_us(problem) / (weight_us(problem) + self._total_us)
        return own_us / self._total_us


def _size(problem: Problem) -> object:
    return problem.dtype, problem.batch, problem.m, problem.n, problem.k
