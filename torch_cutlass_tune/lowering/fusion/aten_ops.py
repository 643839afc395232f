"""ATen's pointwise ops as steps of an epilogue.

As in Inductor's own kernels, every value stays in float32, also where the graph casts it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...core.epilogue import ARITY, DTYPE_BYTES, FLOAT8, ROUNDINGS, Step
from ...core.layouts import name_of
from .flow import aten, is_tensor, may_be_mutated, op_of, value_of

_MAX_POWER = 8
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LOGIC = {"and": "minimum", "or": "maximum", "xor": "ne"}


class UnknownError(Exception):
    """The chain ends here."""


def dtype_of(node: Node) -> str:
    return name_of(value_of(node).dtype)


def constant_of(node: Node) -> float | None:
    """The value that fills the whole tensor, if there is one."""
    place = {aten.full: 1, aten.scalar_tensor: 0}.get(op_of(node))
    if place is None or not is_tensor(node) or may_be_mutated(node):
        return None
    fill = node.args[place]
    return _as_dtype(float(fill), value_of(node).dtype) if isinstance(fill, int | float) else None


def is_exact_in(number: float, dtype: str) -> bool:
    return _as_dtype(float(number), getattr(torch, dtype)) == number


def _as_dtype(number: float, dtype: torch.dtype) -> float:
    with torch.utils._python_dispatch._disable_current_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


class Steps:
    """A growing list of steps, each of which appears once. Methods return a step's place."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self._dtypes: dict[int, str] = {}

    def add(self, op: str, *args: int) -> int:
        return self._place(Step(op, args))

    def source(self, op: str, number: float, dtype: str = "float32") -> int:
        place = self._place(Step(op, (), number))
        self._dtypes[place] = dtype
        return place

    def constant(self, number: float) -> int:
        return self.source("constant", float(number))

    def rounded(self, place: int, dtype: str) -> int:
        if dtype not in ROUNDINGS or self._dtypes.get(place) in (dtype, "bool"):
            return place
        step = Step.parse(list(self.texts)[place])
        if step.op == "constant":
            return self.constant(_as_dtype(step.number, getattr(torch, dtype)))
        place = self.add(dtype, place)
        self._dtypes[place] = dtype
        return place

    def scaled(self, place: int, factor: float) -> int:
        return place if factor == 1 else self.add("mul", place, self.constant(factor))

    def truncate(self, length: int) -> None:
        while len(self.texts) > length:
            self._dtypes.pop(self.texts.popitem()[1], None)

    def _place(self, step: Step) -> int:
        return self.texts.setdefault(str(step), len(self.texts))


def translate(node: Node, steps: Steps, place_of: Callable[[Node], int]) -> int:
    """Raises ``UnknownError``. ``place_of`` gives the step of each tensor that it takes."""
    is_aten = getattr(node.target, "namespace", None) == "aten"
    is_cast = op_of(node) is torch.ops.prims.convert_element_type
    if not is_tensor(node) or dtype_of(node) not in (*DTYPE_BYTES, *FLOAT8 * is_cast):
        raise UnknownError
    if not (is_aten or is_cast) or "should_fallback" in node.meta:
        raise UnknownError

    def operand(arg: Any) -> int:
        if not isinstance(arg, Node):
            return steps.constant(_number(arg))
        if is_tensor(arg) and dtype_of(arg) in FLOAT8:  # only a store rounds to it
            raise UnknownError
        return place_of(arg)

    name = op_of(node).__name__
    if is_cast or name == "clone":
        place = operand(node.args[0])
        return steps.add("ne", place, steps.constant(0)) if dtype_of(node) == "bool" else place
    if name == "where" and len(node.args) == 3:
        return steps.add(name, *map(operand, node.args))
    family = _logic if dtype_of(node) == "bool" else _arithmetic
    return family(name, node, steps, operand)


def _number(arg: Any) -> float:
    if not isinstance(arg, int | float):
        raise UnknownError
    return float(arg)


def _logic(name: str, node: Node, steps: Steps, operand: Callable[[Any], int]) -> int:
    kind, _, connective = name.partition("_")
    if kind in ("logical", "bitwise") and connective in (*_LOGIC, "not"):
        truths = [steps.add("ne", operand(arg), steps.constant(0)) for arg in node.args]
        if connective == "not":
            return steps.add("eq", *truths, steps.constant(0))
        return steps.add(_LOGIC[connective], *truths)
    if name not in (*_COMPARISONS, "isnan", "isinf"):
        raise UnknownError

    x, *others = map(operand, node.args)
    values: list[Any] = [value_of(arg) if isinstance(arg, Node) else arg for arg in node.args]
    dtype = name_of(torch.result_type(values[0], values[-1]))
    if dtype in ("int32", "int64") and any(getattr(x, "dtype", 0) == torch.int32 for x in values):
        raise UnknownError  # float32 cannot tell all of them apart
    bound = values[-1]
    if dtype in ROUNDINGS and isinstance(bound, int | float) and not is_exact_in(bound, dtype):
        raise UnknownError  # some releases of Inductor round it first, and some do not
    if name == "isinf":
        return steps.add("eq", steps.add("abs", x), steps.constant(math.inf))
    return steps.add("ne", x, x) if name == "isnan" else steps.add(name, x, *others)


def _arithmetic(name: str, node: Node, steps: Steps, operand: Callable[[Any], int]) -> int:
    args, options = node.args, {k: v for k, v in node.kwargs.items() if v is not None}
    if name in ("add", "sub") and len(args) in (2, 3):
        alpha = _number(args[2] if len(args) == 3 else options.get("alpha", 1))
        return steps.add(name, operand(args[0]), steps.scaled(operand(args[1]), alpha))
    if options:
        raise UnknownError
    if name in ("clamp", "clamp_min", "clamp_max"):
        ops = ("minimum",) if name == "clamp_max" else ("maximum", "minimum")
        place = operand(args[0])
        for op, bound in zip(ops, args[1:], strict=False):
            place = place if bound is None else steps.add(op, place, operand(bound))
        return place
    if name == "pow":
        return _power(steps, _number(args[1]), operand(args[0]))
    if name == "div" and isinstance(args[1], int | float) and 1e-30 < abs(args[1]) < 1e30:
        return steps.scaled(operand(args[0]), 1 / args[1])  # as eager does
    if ARITY.get(name) != len(args) or name in _COMPARISONS:
        raise UnknownError
    return steps.add(name, *map(operand, args))


def _power(steps: Steps, exponent: float, base: int) -> int:
    if abs(exponent) == 0.5:
        return steps.add("sqrt" if exponent > 0 else "rsqrt", base)
    if abs(exponent) not in range(1, _MAX_POWER + 1):
        raise UnknownError
    power = functools.reduce(functools.partial(steps.add, "mul"), [base] * int(abs(exponent)))
    return power if exponent > 0 else steps.add("reciprocal", power)
