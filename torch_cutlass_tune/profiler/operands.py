"""Random tensors, laid out as the graph's own will be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ..problem import Problem

_MAX_SETS = 128


@dataclass(frozen=True)
class View:
    """A tensor within a named buffer. Operands that share a buffer in the graph share it here."""

    buffer: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def end(self) -> int:
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(spans) + 1

    @property
    def distinct_elements(self) -> int:
        return math.prod(s for s, stride in zip(self.shape, self.strides, strict=True) if stride)


@dataclass(frozen=True)
class OperandSet:
    buffers: dict[str, torch.Tensor]
    out: torch.Tensor

    def tensor(self, view: View) -> torch.Tensor:
        buffer = self.buffers[view.buffer]
        return buffer.as_strided(view.shape, view.strides, buffer.storage_offset() + view.offset)


def sets_to_rotate(bytes_touched: int, l2_bytes: int) -> int:
    """Enough sets that each has left L2 before its next turn."""
    return min(_MAX_SETS, -(-2 * l2_bytes // bytes_touched))


def make_sets(
    problem: Problem, views: Iterable[View], device: torch.device, count: int
) -> list[OperandSet]:
    """Up to ``count`` sets: fewer where small views of a large buffer would take gigabytes."""
    shape, _ = problem.views()["out"]
    dtype = getattr(torch, problem.dtype)
    return [
        OperandSet(buffers, torch.empty(shape, dtype=dtype, device=device))
        for buffers in make_inputs(problem, views, device, count)
    ]


def make_inputs(
    problem: Problem, views: Iterable[View], device: torch.device, count: int
) -> list[dict[str, torch.Tensor]]:
    """The buffers of ``make_sets``, without outputs."""
    lengths: dict[str, int] = {}
    for view in views:
        # Rounded up, so that every set is aligned as a fresh allocation is.
        lengths[view.buffer] = max(lengths.get(view.buffer, 0), -(-view.end // 256) * 256)
    count = max(1, min(count, 2**28 // sum(lengths.values())))

    dtype = getattr(torch, problem.dtype)
    generator = torch.Generator(device).manual_seed(0)  # the user's random state stays as it is
    # Real data, since zeros draw less power and so run faster. The product has variance 1.
    pools = {
        name: torch.empty(count, length, dtype=dtype, device=device).normal_(
            std=problem.k**-0.25, generator=generator
        )
        for name, length in lengths.items()
    }
    return [{name: pool[i] for name, pool in pools.items()} for i in range(count)]
