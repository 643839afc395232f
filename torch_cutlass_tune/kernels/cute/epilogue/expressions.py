"""Writes an epilogue's steps as C++ statements on floats.

A short-K tile leaves about 20 instructions per element to hide behind the next tile's MMAs, so two
things are done that the compiler may not do. Successive constant factors of one value are merged,
and sums such as ``1 + tanh(x)`` get a function of their own, which is also more exact. No factor is
moved across a product of two values, which could then overflow.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ....core.epilogue import ROUNDINGS, Step

TYPES = {"bfloat16": "__nv_bfloat16", "float16": "__half", "float32": "float", "bool": "bool"}
TYPES |= {"float8_e4m3fn": "Fp8E4M3", "float8_e5m2": "Fp8E5M2"}
TYPES["int32"] = "float"  # its bits travel in one

_LOG2_E = math.log2(math.e)
_MAX_FACTOR = 2.0**12  # merging larger ones would move where a value overflows

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMS = {
    **{dtype: f"rounded<{TYPES[dtype]}>({{}})" for dtype in ROUNDINGS},
    **{op: f"float({{}} {sign} {{}})" for op, sign in _COMPARISONS.items()},
    **{op: f"{op}f({{}})" for op in ("rsqrt", "expm1", "log", "log2", "log1p", "erf", "erfc")},
    **{op: f"{op}f({{}})" for op in ("floor", "ceil", "trunc")},
    "round": "rintf({})",
    "abs": "fabsf({})",
    "sign": "float({0} > 0) - float({0} < 0)",
    "relu": "maximum({}, 0.0f)",
    "sqrt": "square_root({})",
    "exp2": "power_of_two({})",
    "tanh": "hyperbolic_tangent({})",
    "reciprocal": "quotient(1.0f, {})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "div": "quotient({}, {})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
    "where": "{} != 0 ? {} : {}",
}


class _Scaled(NamedTuple):
    name: str
    factor: float = 1.0

    def __str__(self) -> str:
        return self.name if self.factor == 1 else f"({self.name} * {_literal(self.factor)})"

    def times(self, factor: float) -> _Scaled:
        if 1 / _MAX_FACTOR <= abs(self.factor * factor) <= _MAX_FACTOR:
            return _Scaled(self.name, self.factor * factor)
        return _Scaled(f"({self} * {_literal(factor)})")


def statements(steps: Sequence[Step], stores: Sequence[tuple[str, int]]) -> list[str]:
    """They read ``products`` and ``sides``, and fill ``results``."""
    values: list[_Scaled] = []
    lines = []
    for place, step in enumerate(steps):
        value = _expression(step, steps, values)
        lines.append(f"[[maybe_unused]] const float v{place} = {value.name};")
        values.append(_Scaled(f"v{place}", value.factor))
    for index, (dtype, place) in enumerate(stores):
        if dtype == "int32":
            product = f"products[{int(steps[place].number)}]"
            lines.append(f"results[{index}] = __uint_as_float({product});")
            continue
        (unrounded,) = steps[place].args if steps[place].op == dtype else (place,)
        lines.append(f"results[{index}] = {values[unrounded]};")  # the store rounds it
    return lines


def _expression(step: Step, steps: Sequence[Step], values: Sequence[_Scaled]) -> _Scaled:
    def constant(place: int) -> float | None:
        return steps[place].number if steps[place].op == "constant" else None

    def one_plus(function: str, total: Step) -> _Scaled | None:
        """The x of ``1 + function(x)``."""
        for one, other in (total.args, total.args[::-1]) if total.op == "add" else ():
            if constant(one) == 1 and steps[other].op == function:
                return values[steps[other].args[0]]
        return None

    args = [values[arg] for arg in step.args]
    match step.op:
        case "constant":
            return _Scaled(_literal(step.number))
        case "product":
            return _Scaled(f"as_float(products[{int(step.number)}])")
        case "side":
            return _Scaled(f"sides[{int(step.number)}]")
        case "neg":
            return args[0].times(-1)
        case "mul":
            for factor, other in zip(map(constant, step.args), args[::-1], strict=True):
                if factor is not None:
                    return other.times(factor)
            has_logistic = any(one_plus("tanh", steps[arg]) for arg in step.args)
            if has_logistic and {args[0].factor, args[1].factor} == {0.5, 2}:  # as in a GELU
                return _Scaled(f"{args[0].name} * {args[1].name}")  # exact, and one is at most 1
            return _Scaled(f"{args[0]} * {args[1]}")
        case "exp":
            return _Scaled(f"power_of_two({args[0].times(_LOG2_E)})")
        case "sigmoid":
            return _Scaled(f"logistic({args[0].times(-_LOG2_E)})")
        case "add" if x := one_plus("tanh", step):
            return _Scaled(f"logistic({x.times(-2 * _LOG2_E)})", 2)
        case "add" if x := one_plus("erf", step):
            return _Scaled(f"one_plus_erf({x})")
        case "reciprocal" if x := one_plus("exp", steps[step.args[0]]):
            return _Scaled(f"logistic({x.times(_LOG2_E)})")
        case "div" if x := one_plus("exp", steps[step.args[1]]):
            return _Scaled(f"{args[0]} * logistic({x.times(_LOG2_E)})")
    return _Scaled(_FORMS[step.op].format(*args))


def _literal(number: float) -> str:
    if 1e-37 < abs(number) < 3e38 or number == 0:
        return f"({float(number)!r}f)"
    try:
        bits = struct.pack("<f", number)
    except OverflowError:
        bits = struct.pack("<f", math.copysign(math.inf, number))
    return f"__uint_as_float({int.from_bytes(bits, 'little'):#x}u)"
