"""Which kernel runs a GEMM at which size. Generated code holds this table as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ..core.calls import Call
from ..core.decision import Candidate
from ..core.problem import Gpu, Problem
from ..kernels import FAMILIES
from . import library

AXES = ("m", "k", "n", "batch")

_MAX_RATIO = 2  # of a size to the tuned one; beyond it, the contest says nothing
FILLS_THE_GPU = 2048  # from this size on, a larger one mostly has the same winner


@dataclass(frozen=True)
class Bucket:
    problem: Problem
    """What was tuned."""
    candidate: Candidate | None
    """``None`` stands for ATen."""
    built_by: str = ""
    limit: int = 0
    """The largest size that it serves, unless it is the last."""


@dataclass(frozen=True)
class Table:
    """A static GEMM has one bucket, and no axis."""

    buckets: tuple[Bucket, ...]
    axis: str | None = None
    """The size that picks the bucket."""
    call: Call | None = None
    """What ATen runs in our place, unless work is fused."""
    has_library: bool = False
    """Whether ATen takes sizes far from the tuned ones, or only those that no kernel can run."""
    is_steady: bool = False
    """Whether no kernel that may still be running can write the weights or their scales."""

    @classmethod
    def static(cls, problem: Problem, candidate: Candidate, built_by: str = "") -> Table:
        return cls((Bucket(problem, candidate, built_by),))

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def look_up(self, sizes: Sequence[int], gpu: Gpu) -> tuple[Bucket, Problem] | None:
        """The bucket whose kernel runs a call, and the call's problem. ``None`` means no kernel.

        ``sizes`` are as in ``Problem.sizes``. A static GEMM's calls have none.
        """
        if self.axis is None:
            return self.buckets[0], self.buckets[0].problem
        size = getattr(_resized(self.buckets[0].problem, sizes), self.axis)
        bucket = next((b for b in self.buckets if size <= b.limit), self.buckets[-1])
        if (candidate := bucket.candidate) is None:
            return None
        problem = _resized(bucket.problem, sizes)
        if self.has_library and library.can_run(problem) and not self._is_near(problem, bucket):
            return None
        can_run = FAMILIES[candidate.family].can_run(candidate, problem, gpu)
        return (bucket, problem) if can_run else None

    def _is_near(self, problem: Problem, bucket: Bucket) -> bool:
        for axis in AXES:
            size, tuned = getattr(problem, axis), getattr(bucket.problem, axis)
            if axis == self.axis:
                if size > _MAX_RATIO * bucket.limit and not self._is_open_ended(bucket):
                    return False
            elif not tuned / _MAX_RATIO <= size <= tuned * _MAX_RATIO:
                return False
        return True

    def _is_open_ended(self, bucket: Bucket) -> bool:
        """Whether its winner suits any larger size. A split of K does not suit a larger output."""
        is_split = bucket.candidate is not None and bucket.candidate.split > 1
        is_large = getattr(bucket.problem, str(self.axis)) >= FILLS_THE_GPU
        return is_large and (self.axis == "k" or not is_split)


def _resized(problem: Problem, sizes: Sequence[int]) -> Problem:
    given = iter(sizes)
    return problem.resized(lambda _: next(given))
