"""The record of a GEMM whose work is divided among experts, and the routing that it is tuned on."""

from __future__ import annotations

import collections
import functools
import itertools
import random
from dataclasses import dataclass, replace
from typing import Literal

from .epilogue import Resize

Routing = Literal["rows", "depth", "picked"]
IndexRole = Literal["routes", "gather", "lookup", "scatter"]

_POPULARITY_SPREAD = 0.5  # of its logarithm: the busiest of 128 experts gets three times the mean
_DRAWS = 4096


@dataclass(frozen=True)
class Experts:
    """An int32 tensor, the *routes*, says at run time which expert does what:

    - ``rows``: it holds the end of each expert's rows of A, and each has its own B. Rows after the
      last end have a product of zero.
    - ``depth``: it holds the end of each expert's part of K, and each gives one matrix of a batch.
    - ``picked``: it holds, for each matrix of a batch, the expert whose B it takes.
    """

    count: int
    routing: Routing
    gathers_from: int = 0
    """If not 0, A has so many rows. An int32 tensor names one for each of M, or -1 for zeros."""
    scatters: bool = False
    """Whether an int64 permutation gives each row of the result its place."""
    alternates: bool = False
    """Whether a gated pair's products are the even and the odd columns of one weight."""
    per_expert: tuple[int, ...] = ()
    """The places of the side inputs that have a row for each expert, ``strides[0]`` apart."""
    tables: tuple[int, ...] = ()
    """Those of the side inputs of ``period`` rows, of which an int32 tensor names one for each."""

    @property
    def indices(self) -> list[IndexRole]:
        """Its integer tensors, in a launch's order."""
        needed: dict[IndexRole, object] = {
            "routes": True,
            "gather": self.gathers_from != 0,
            "lookup": self.tables,
            "scatter": self.scatters,
        }
        return [role for role in needed if needed[role]]

    def resized(self, new: Resize) -> Experts:
        return replace(self, count=new(self.count), gathers_from=new(self.gathers_from))


@functools.lru_cache(maxsize=256)
def typical_sizes(count: int, total: int) -> tuple[int, ...]:
    """How a trained router might divide ``total`` rows: unevenly, and the same each time."""
    draw, draws = random.Random(0), min(total, _DRAWS)
    popularity = [draw.lognormvariate(0, _POPULARITY_SPREAD) for _ in range(count)]
    hits = collections.Counter(draw.choices(range(count), popularity, k=draws))
    ends = [x * total // draws for x in itertools.accumulate(hits[i] for i in range(count))]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))
