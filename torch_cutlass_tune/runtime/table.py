"""Which kernel runs a GEMM at which size. Generated code holds this table as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ..core.calls import OPS, Call, in_launch_order
from ..core.decision import Candidate
from ..core.layouts import Layout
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
    """A static GEMM has one bucket, and none of the other fields."""

    buckets: tuple[Bucket, ...]
    call: Call | None = None
    """Gives the problem that the tensors of each call pose."""
    axis: str = "m"
    """The size that picks the bucket."""
    has_library: bool = False
    """Whether ATen takes sizes far from the tuned ones, or only those that no kernel can run."""

    @classmethod
    def static(cls, problem: Problem, candidate: Candidate, built_by: str = "") -> Table:
        return cls((Bucket(problem, candidate, built_by),))

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def look_up(self, layouts: Sequence[Layout], gpu: Gpu) -> tuple[Bucket, Problem] | None:
        """The bucket whose kernel runs these tensors, and their problem. ``None`` means ATen."""
        if self.call is None:
            (bucket,) = self.buckets
            return (bucket, bucket.problem) if _lie_as_tuned(layouts, bucket.problem) else None
        by_role = dict(zip(in_launch_order(OPS[self.call.op].arguments), layouts, strict=False))
        if self.call.refusal(by_role):
            return None
        problem = self.call.problem(by_role)
        size = getattr(problem, self.axis)
        bucket = next((b for b in self.buckets if size <= b.limit), self.buckets[-1])
        if (candidate := bucket.candidate) is None:
            return None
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
        is_large = getattr(bucket.problem, self.axis) >= FILLS_THE_GPU
        return is_large and (self.axis == "k" or not is_split)


def _lie_as_tuned(layouts: Sequence[Layout], problem: Problem) -> bool:
    """A fusion's tensors may have any shape. Like Inductor, it trusts their planned strides."""
    if problem.epilogue:
        return True
    for layout, x in zip(layouts, problem.inputs(), strict=True):
        strides = zip(x.shape, layout.as_operand().strides, x.strides, strict=True)
        has_shape = x.role == "side" or (1, *layout.shape)[-3:] == x.shape
        if not has_shape or any(size > 1 and found != wanted for size, found, wanted in strides):
            return False
    return True
