"""Has Inductor add up the results of each token's experts as pointwise work.

It does so only for fewer than 8, which is just what many models choose. As a reduction, the sum of
4096x8x2048 takes 160 us on an H200, four times as long as reading it does.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch._inductor import config, lowering
from torch.fx import Node

from .flow import aten, first_input, is_fusible, is_tensor, shape_of

_MOST_CHOSEN = 16


def sums_after(gemms: Iterable[Node]) -> list[Node]:
    """The short sums over rows that Inductor would compute straight from these GEMMs' results."""
    found, waiting = list[Node](), list(gemms)
    seen = set(waiting)
    while waiting:
        for user in waiting.pop().users.keys() - seen:
            seen.add(user)
            if is_fusible(user) and is_tensor(user):
                (found if _is_short_sum(user) else waiting).append(user)
    return found


def unroll(sums: Iterable[Node]) -> None:
    """After this, they no longer read as ops of ATen."""
    for node in sums:
        node.target = _unrolled_sum


def _is_short_sum(node: Node) -> bool:
    dims: Any = node.args[1] if node.target is aten.sum.dim_IntList else None
    if not dims or len(dims) > 1:
        return False
    shape = shape_of(first_input(node))
    if len(shape) < 3 or dims[0] % len(shape) != len(shape) - 2:
        return False
    return type(shape[-2]) is int and shape[-2] <= _MOST_CHOSEN


def _unrolled_sum(*args: Any, **kwargs: Any) -> Any:
    with config.patch(unroll_reductions_threshold=_MOST_CHOSEN + 1):
        return lowering.lowerings[aten.sum.dim_IntList](*args, **kwargs)


_unrolled_sum._inductor_lowering_function = True  # type: ignore[attr-defined]
