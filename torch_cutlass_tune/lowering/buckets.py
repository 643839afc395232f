"""The sizes at which a problem with symbolic shapes is tuned. Nothing here adds a guard."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..core.problem import Problem
from ..profiler.operands import View
from ..runtime.table import AXES
from .symbols import (
    UNDEFINED,
    UNKNOWN_SIZE,
    Size,
    Values,
    at,
    simplified,
    size_at,
    substituted,
    symbols_in,
)

_LARGEST = 2**31
_AFFORDABLE_ELEMENTS = 2**29  # in all tensors of a bucket, or twice the example's if that is more


@dataclass(frozen=True)
class Shapes:
    problem: Problem
    views: tuple[View, ...]
    """All that its contests read, A and B first."""
    obeys_guards: bool = False
    """Whether Inductor's code runs in them, which is safe only at sizes that the graph can have."""

    @functools.cached_property
    def axis(self) -> str:
        """The size that is put in buckets.

        With ``dynamic=True`` most sizes are symbolic, whether or not they will ever change. One
        that depends on data will, and so will a batch times a length. Otherwise the best guess is
        the size that counts A's lines in memory: M, or in a weight's gradient K.
        """
        lines = "k" if self.problem.a.strides[1] == 1 else "m"

        def promise(axis: str) -> tuple[object, ...]:
            size = getattr(self.problem, axis)
            count = len(symbols_in([size]))
            return count > 0, _depends_on_data(size), count > 1, axis == lines, size_at(size)

        return max(AXES, key=promise)

    @functools.cached_property
    def example(self) -> Values:
        return _largest_within(self.size, UNKNOWN_SIZE) if _depends_on_data(self.size) else {}

    @property
    def size(self) -> Size:
        return getattr(self.problem, self.axis)

    def buckets(self, limits: Sequence[int], *, with_example: bool) -> dict[int, Values]:
        """For each limit that is of use, in order, the symbols' values at which it is tuned.

        ``with_example``, its size is one of them, and shows that twice its memory can be afforded.
        """
        size, example = self.size, self.example
        has_run = not any(_depends_on_data(getattr(self.problem, axis)) for axis in AXES)
        known = self._elements(example if has_run and with_example else _largest_within(size, 1))
        # Inductor's code for a smaller example has 32-bit indices.
        affordable = max(_AFFORDABLE_ELEMENTS, known, min(2 * known, _LARGEST - 1))
        found: dict[int, tuple[int, Values]] = {}  # by the size that is tuned
        for limit in sorted({*limits, *[_size_at(size, example)] * with_example}):
            values = example if limit == _size_at(size, example) else _largest_within(size, limit)
            tuned = _size_at(size, values)
            if tuned <= limit and 0 < self._elements(values) <= affordable and self._can_be(values):
                found[tuned] = (limit, found.get(tuned, (0, values))[1])
        return dict(sorted(found.values(), key=lambda bucket: bucket[0]))

    def _elements(self, values: Values) -> int:
        """0 where the values make no sense together."""
        try:
            views = [view.resized(at(values)) for view in self.views]
        except UNDEFINED:
            return 0
        a, b = views[0].shape, views[1].shape
        is_sound = all(min(x.shape, default=1) > 0 <= min((*x.strides, x.offset)) for x in views)
        if not is_sound or (a[:-2], a[-1]) != (b[:-2], b[-2]):
            return 0
        return sum(view.end for view in views) + math.prod(a[:-1]) * b[-1]

    def _can_be(self, values: Values) -> bool:
        """That two sizes differ is left out, since no access to memory depends on it."""
        try:
            return all(substituted(fact, values) for fact in self._facts)
        except UNDEFINED:
            return False

    @functools.cached_property
    def _facts(self) -> list[sympy.Basic]:
        own = set(symbols_in(size for view in self.views for size in view.shape))
        facts = V.graph.sizevars.shape_env.get_axioms() if self.obeys_guards else ()
        return [
            fact
            for fact in facts
            if fact.free_symbols and fact.free_symbols <= own and not isinstance(fact, sympy.Ne)
        ]


def _depends_on_data(size: Size) -> bool:
    return bool(free_unbacked_symbols(size))


def _size_at(size: Size, values: Values) -> int:
    try:
        return size_at(size, values)
    except UNDEFINED:
        return 0


def _largest_within(size: Size, limit: int) -> Values:
    symbols = []
    for symbol in symbols_in([size := simplified(size)]):
        bounds = V.graph.sizevars.shape_env.bound_sympy(symbol)
        allowed = range(int(max(bounds.lower, 1)), int(min(bounds.upper, _LARGEST)) + 1)
        symbols.append((symbol, size_at(symbol), allowed))
    return _moved(size, limit, *symbols)


@functools.lru_cache(maxsize=1024)
def _moved(size: Size, limit: int, *symbols: tuple[sympy.Symbol, int, range]) -> Values:
    """Moves one symbol after the other from its example, the largest first, within its range."""
    values: dict[sympy.Symbol, int] = {}
    for symbol, _, allowed in sorted(symbols, key=lambda item: -item[1]):
        if allowed:
            fitting = bisect.bisect_right(
                allowed, limit, key=lambda value: _size_at(size, {**values, symbol: value})
            )
            values[symbol] = allowed[max(0, fitting - 1)]
            if _size_at(size, values) == limit:
                break
    return values
