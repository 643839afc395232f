"""The sizes at which a GEMM with symbolic shapes is tuned. Nothing here adds a guard."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

from torch._inductor.virtualized import V

from ..dispatch import AXES
from .describe import Gemm, Values, simplified, value_of

_LARGEST = 2**31
_AFFORDABLE_ELEMENTS = 2**29  # in all tensors of a bucket, or twice the example's if that is more


def varying(gemm: Gemm) -> tuple[str, Any]:
    """The name and the expression of the size that is put in buckets."""
    batch, m, k = (1, *gemm.nodes["a"].get_size())[-3:]
    sizes = {"batch": batch, "m": m, "k": k, "n": gemm.nodes["b"].get_size()[-1]}
    axis = next((axis for axis in AXES if not simplified(sizes[axis]).is_number), "m")
    return axis, simplified(sizes[axis])


def buckets(gemm: Gemm, limits: Sequence[int]) -> dict[int, Values]:
    """For each limit that is of use, in order, the symbols' values at which it is tuned.

    The example's size is always one of them.
    """
    _, size = varying(gemm)
    affordable = max(_AFFORDABLE_ELEMENTS, 2 * _elements(gemm, {}))
    found: dict[int, tuple[int, Values]] = {}  # by the size that is tuned
    for limit in sorted({*limits, value_of(size)}):
        values = {} if limit == value_of(size) else _largest_within(size, limit)
        tuned = value_of(size, values)
        if tuned <= limit and 0 < _elements(gemm, values) <= affordable:
            found[tuned] = (limit, found.get(tuned, (0, values))[1])
    return dict(sorted(found.values(), key=lambda bucket: bucket[0]))


def _largest_within(size: Any, limit: int) -> Values:
    """Moves one symbol after the other, the largest first, each within its range."""
    values: dict[Any, int] = {}
    for symbol in sorted(size.free_symbols, key=lambda s: (-value_of(s), str(s))):
        bounds = V.graph.sizevars.shape_env.bound_sympy(symbol)
        allowed = range(int(max(bounds.lower, 1)), int(min(bounds.upper, _LARGEST)) + 1)
        if allowed:
            fitting = bisect.bisect_right(
                allowed, limit, key=lambda value: value_of(size, {**values, symbol: value})
            )
            values[symbol] = allowed[max(0, fitting - 1)]
            if value_of(size, values) == limit:
                break
    return values


def _elements(gemm: Gemm, values: Values) -> int:
    """0 where the values make no sense together."""
    views = gemm.views(values)
    a, b = views["a"].shape, views["b"].shape
    is_sound = all(
        min(view.shape, default=1) > 0 and min((*view.strides, view.offset)) >= 0
        for view in views.values()
    )
    if not is_sound or (a[:-2], a[-1]) != (b[:-2], b[-2]):
        return 0
    return sum(view.end for view in views.values()) + math.prod(a[:-1]) * b[-1]
