"""The sizes at which a GEMM with symbolic shapes is tuned. Nothing here adds a guard."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...runtime.table import AXES
from .describe import UNKNOWN_SIZE, LoweredGemm, Values, simplified, value_of

# What sympy raises for a size such as s // (s // 32), at a value that the model never has.
_UNDEFINED = (ArithmeticError, AssertionError, TypeError, ValueError)
_LARGEST = 2**31
_AFFORDABLE_ELEMENTS = 2**29  # in all tensors of a bucket, or twice the example's if that is more


def varying(gemm: LoweredGemm) -> tuple[str, Any]:
    """The name and the expression of the size that is put in buckets.

    With ``dynamic=True`` most sizes are symbolic, whether or not they will ever change. One that
    depends on data will, and otherwise M is the best guess, and after it the largest.
    """
    sizes = _sizes(gemm)

    def promise(axis: str) -> tuple[object, ...]:
        size = sizes[axis]
        return bool(size.free_symbols), _depends_on_data(size), axis == "m", value_of(size)

    axis = max(AXES, key=promise)
    return axis, sizes[axis]


def buckets(gemm: LoweredGemm, limits: Sequence[int], *, with_example: bool) -> dict[int, Values]:
    """For each limit that is of use, in order, the symbols' values at which it is tuned.

    ``with_example``, its size is one of them, and shows that twice its memory can be afforded.
    """
    _, size = varying(gemm)
    example = _largest_within(size, UNKNOWN_SIZE) if _depends_on_data(size) else {}
    has_run = not any(map(_depends_on_data, _sizes(gemm).values()))
    known = _elements(gemm, example if has_run and with_example else _largest_within(size, 1))
    affordable = max(_AFFORDABLE_ELEMENTS, 2 * known)
    found: dict[int, tuple[int, Values]] = {}  # by the size that is tuned
    for limit in sorted({*limits, *[_size_at(size, example)] * with_example}):
        values = example if limit == _size_at(size, example) else _largest_within(size, limit)
        tuned = _size_at(size, values)
        if tuned <= limit and 0 < _elements(gemm, values) <= affordable:
            found[tuned] = (limit, found.get(tuned, (0, values))[1])
    return dict(sorted(found.values(), key=lambda bucket: bucket[0]))


def _sizes(gemm: LoweredGemm) -> dict[str, Any]:
    batch, m, k = (1, *gemm.nodes["a"].get_size())[-3:]
    sizes = {"batch": batch, "m": m, "k": k, "n": gemm.nodes["b"].get_size()[-1]}
    return {axis: simplified(size) for axis, size in sizes.items()}


def _depends_on_data(size: Any) -> bool:
    return bool(free_unbacked_symbols(size))


def _size_at(size: Any, values: Values) -> int:
    try:
        return value_of(size, values)
    except _UNDEFINED:
        return 0


def _largest_within(size: Any, limit: int) -> Values:
    """Moves one symbol after the other, the largest first, each within its range."""
    values: dict[Any, int] = {}
    for symbol in sorted(size.free_symbols, key=lambda s: (-value_of(s), str(s))):
        bounds = V.graph.sizevars.shape_env.bound_sympy(symbol)
        allowed = range(int(max(bounds.lower, 1)), int(min(bounds.upper, _LARGEST)) + 1)
        if allowed:
            fitting = bisect.bisect_right(
                allowed, limit, key=lambda value: _size_at(size, {**values, symbol: value})
            )
            values[symbol] = allowed[max(0, fitting - 1)]
            if _size_at(size, values) == limit:
                break
    return values


def _elements(gemm: LoweredGemm, values: Values) -> int:
    """0 where the values make no sense together."""
    try:
        views = gemm.views(values)
    except _UNDEFINED:
        return 0
    a, b = views[0].shape, views[1].shape
    is_sound = all(
        min(view.shape, default=1) > 0 and min((*view.strides, view.offset)) >= 0 for view in views
    )
    if not is_sound or (a[:-2], a[-1]) != (b[:-2], b[-2]):
        return 0
    return sum(view.end for view in views) + math.prod(a[:-1]) * b[-1]
