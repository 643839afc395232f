"""The products of experts in torch's own ops, for ``evaluate``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import torch

from ..core.experts import IndexRole
from ..core.problem import Problem
from ..system import devices

Block = tuple[slice, slice, slice]
"""Of batches, rows and columns."""

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def product(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    indices: Mapping[IndexRole, torch.Tensor],
    block: Block,
    multiply: Multiply,
) -> torch.Tensor:
    """One block of it. ``b`` has only the block's columns."""
    (batches, rows, _), routes = block, indices["routes"]
    if problem.routing == "picked":
        return multiply(a[batches, rows], b[routes[batches]])
    if problem.routing == "depth":
        owner, parts = owners(routes, problem.k), []
        for expert, span in list(enumerate(_spans(routes, range(problem.k))))[batches]:
            is_own = owner[span] == expert
            left, right = a[:1, rows, span].where(is_own, 0), b[:1, span].where(is_own[:, None], 0)
            parts.append(multiply(left, right))
        return torch.cat(parts)

    if (sources := indices.get("gather")) is None:
        left = a[:, rows]
    else:  # as bytes, since fp8 cannot be indexed
        taken = a.view(torch.uint8)[:, sources[rows].clamp_min(0)]
        left = taken.where(sources[rows, None] >= 0, 0).view(a.dtype)
    owner = owners(routes, problem.m)[rows, None]
    result = a.new_zeros(1, len(owner), b.shape[-1], dtype=torch.float32)
    for expert, span in enumerate(_spans(routes, range(problem.m)[rows])):
        if len(owner[span]):
            own = multiply(left[:, span], b[expert, None])
            result[:, span] = own.where(owner[span] == expert, result[:, span])
    return result


def owners(ends: torch.Tensor, total: int) -> torch.Tensor:
    """The expert of each row, or their count for one after the last end."""
    rows = torch.arange(total, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, rows, right=True)


def _spans(ends: torch.Tensor, part: range) -> list[slice]:
    """Where in ``part`` each expert may have work. While a graph is captured, that is anywhere."""
    if devices.is_capturing():
        return [slice(None)] * len(ends)
    bounds = (max(0, end - part.start) for end in (0, *ends.tolist()))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))
