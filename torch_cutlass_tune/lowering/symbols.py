"""Sizes that may be symbolic. Nothing here adds a guard.

A size is an int or a sympy expression in one standard form. So ``==`` is true only of sizes that
are equal in every call, and records such as ``Problem`` can hold either kind.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Max

Size = Any
Values = Mapping[sympy.Symbol, int]
"""For some symbols. Any other has its example value."""

UNKNOWN_SIZE = 1024  # stands for a size that depends on data, and so has no example

# What sympy raises for a size such as s // (s // 32), at a value that the model never has.
UNDEFINED = (ArithmeticError, AssertionError, TypeError, ValueError)


def size_of(value: Any) -> Size:
    """Of an int, a ``SymInt`` or an expression."""
    if isinstance(value, torch.SymInt):
        value = value.node.expr
    return _expanded(value) if isinstance(value, sympy.Expr) else int(value)


@functools.lru_cache(maxsize=4096)
def _expanded(expression: sympy.Expr) -> Size:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_number else expanded


def product(sizes: Iterable[Size]) -> Size:
    return _product(*sizes)


@functools.lru_cache(maxsize=4096)
def _product(*sizes: Size) -> Size:
    return size_of(math.prod(sizes))


def strides_of(shape: Sequence[Size], strides: Iterable[Any]) -> tuple[Size, ...]:
    """Without torch's ``Max(1, size)``, which matters only while the tensor is empty."""
    floors = {_at_least_one(size): size for size in shape if type(size) is not int}
    return tuple(
        x if type(x) is int else size_of(x.xreplace(floors)) for x in map(size_of, strides)
    )


@functools.lru_cache(maxsize=1024)
def _at_least_one(size: sympy.Expr) -> sympy.Expr:
    return Max(1, size)


def symbols_in(sizes: Iterable[Size]) -> list[sympy.Symbol]:
    return sorted({x for size in sizes for x in getattr(size, "free_symbols", ())}, key=str)


def simplified(value: Any) -> Any:
    """With all that the current graph has learnt about its symbols."""
    return V.graph.sizevars.simplify(sympy.sympify(int(value) if type(value) is bool else value))


def size_at(size: Size, values: Values | None = None) -> int:
    return size if type(size) is int else int(substituted(simplified(size), values))


def substituted(expression: Any, values: Values | None = None) -> Any:
    hint, given = V.graph.sizevars.optimization_hint, values or {}
    return expression.xreplace(
        {
            x: sympy.Integer(given[x] if x in given else hint(x, fallback=UNKNOWN_SIZE))
            for x in expression.free_symbols
        }
    )


def at(values: Values | None = None) -> functools.partial[int]:
    """For a record's ``resized``."""
    return functools.partial(size_at, values=values)
