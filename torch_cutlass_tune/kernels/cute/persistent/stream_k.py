"""Stream-K: how a problem is cut, what that costs, and the workspace that it takes.

stream_k_scheduler.cuh explains shares and strips. A candidate's ``split`` is its count of shares.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ....core.problem import ELEMENT_BYTES, Gpu, Problem
from ... import cost
from ...elements import ELEMENTS
from ...plan import WORKSPACE, Pointer
from .. import counters
from .kernel import PersistentKernel

_MAX_SPLIT = 255
_MAX_WORKSPACE_BYTES = 2**26
_MAX_WAVES = 3
_MIN_BYTES_OF_K = 1024  # in a share
_MIN_ROWS = 129  # fewer are the swapped kernels' field
_WARPS = 8

_PARTIAL_BYTE_NS = 0.010  # for one block to write or read its part of a tile
_ARRIVAL_NS = 1000
_OUT_OF_STEP = 1.05  # for strips at different places of K, which share less through L2


def suits(kernel: PersistentKernel) -> bool:
    """Smaller tiles load too much, and larger ones leave no registers for the parts."""
    sums = kernel.accumulators + ELEMENTS[kernel.element].promotes * kernel.tile_n // 2
    return not kernel.pingpong and kernel.accumulators >= 64 and sums <= 128


@dataclass(frozen=True)
class Cut:
    rows: int
    """Rows of cluster tiles, counted through all batches."""
    columns: int
    depth: int
    """The K blocks of one tile."""
    split: int
    kernel: PersistentKernel

    @classmethod
    def of(cls, kernel: PersistentKernel, problem: Problem, split: int) -> Cut:
        """No share is empty, even if the problem is smaller than the one that was tuned."""
        rows, columns = kernel.grid(problem.widened)
        depth = -(-problem.k // kernel.tile_k)
        return cls(rows * problem.batch, columns, depth, min(split, columns * depth), kernel)

    @property
    def strips(self) -> int:
        return self.rows * self.split

    @property
    def share(self) -> int:
        """The K blocks of the longest share."""
        return -(-self.columns * self.depth // self.split)

    @property
    def tile_bytes(self) -> int:
        return self.kernel.tile_m * self.kernel.tile_n * 4

    @property
    def workspace_bytes(self) -> int:
        return self._counter_bytes + 2 * self.strips * self.kernel.cluster_size * self.tile_bytes

    @property
    def fits(self) -> bool:
        """Whether the kernel's counters and 32-bit indices hold it, in a modest workspace."""
        is_countable = self.split <= _MAX_SPLIT and self.share * self.split * self.split < 2**31
        return is_countable and self.workspace_bytes <= _MAX_WORKSPACE_BYTES

    @property
    def arguments(self) -> dict[str, object]:
        first, sums = Pointer(WORKSPACE), Pointer(WORKSPACE, self._counter_bytes)
        return {"split": self.split, "counters": first, "partial_sums": sums, "tag": counters.TAG}

    @property
    def _counter_bytes(self) -> int:
        size = self.strips * self.kernel.cluster_size * _WARPS * counters.BYTES
        return size + -size % 512


def cuts(kernel: PersistentKernel, problem: Problem, gpu: Gpu) -> list[Cut]:
    """Splits that fill one to three waves, and each rounded down to a multiple of the columns."""
    if problem.m < _MIN_ROWS:
        return []
    whole = Cut.of(kernel, problem, 1)
    clusters = gpu.sms // kernel.cluster_size
    splits = {waves * clusters // whole.rows for waves in range(1, _MAX_WAVES + 1)}
    splits |= {split - split % whole.columns for split in splits}
    found = (replace(whole, split=x) for x in sorted(splits) if x > 1 and whole.columns % x)
    return [cut for cut in found if cut.fits and cut.share * kernel.k_bytes >= _MIN_BYTES_OF_K]


def estimate_us(cut: Cut, problem: Problem, gpu: Gpu, rates: cost.Rates) -> float:
    """As a GEMM whose tiles are the strips, and then the traffic of the parts."""
    kernel = cut.kernel
    width = kernel.tile_n * kernel.cluster_n
    strips = replace(problem, n=cut.split * width, k=cut.share * kernel.tile_k)
    multiplying_us = cost.estimate_us(kernel, kernel.stages, 1, "along_m", strips, gpu, rates)
    # A is read again for each place of K at which strips are at the same time.
    period = math.gcd(cut.columns, cut.split)
    places = min(cut.columns // period, 2 + max(0, (cut.split - cut.columns) // period - 1))
    lines = problem.batch * (places * problem.m + problem.widened.n)
    loading = lines * problem.k * ELEMENT_BYTES[problem.dtype] * rates.dram_byte
    multiplying_us *= _OUT_OF_STEP if places > 1 else 1

    others = -(-cut.split // cut.columns) - (places == 1)
    parts = (1 + others) * cut.tile_bytes * _PARTIAL_BYTE_NS + _ARRIVAL_NS
    epilogues = cut.columns // cut.split * kernel.tile_m * kernel.tile_n * rates.stored_element
    waves = -(-cut.strips // kernel.clusters(strips, gpu.sms))
    return (cost.slowest(multiplying_us * 1000, loading) + waves * (parts + epilogues)) / 1000
