"""An integer that remembers how it follows from a call's sizes, and what was assumed of them.

Given these in place of a problem's sizes, the code that plans one launch gives the plan of all
launches for which its branches go the same way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Sizes = Sequence[int]

_FORMS = {
    **{op: f"({{}} {sign} {{}})" for op, sign in {"add": "+", "sub": "-", "mul": "*"}.items()},
    **{op: f"({{}} {sign} {{}})" for op, sign in {"lt": "<", "le": "<=", "eq": "=="}.items()},
    **{op: f"({{}} {sign} {{}})" for op, sign in {"gt": ">", "ge": ">=", "ne": "!="}.items()},
    "rshift": "({} >> {})",
    "floordiv": "floor_div({}, {})",
    "mod": "floor_mod({}, {})",
}
_NEUTRAL = {"add": 0, "mul": 1}


def _method(op: str, *, is_reflected: bool = False) -> Callable[[Formula, Any], Any]:
    def method(self: Formula, other: Any) -> Any:
        if not isinstance(other, Formula | int | float):
            return NotImplemented
        if type(other) is int and other == _NEUTRAL.get(op):
            return self
        if type(other) is int and (op, other) == ("mul", 0):
            return 0
        own = other if isinstance(other, Formula) else Formula(_literal(other), lambda _: other)
        x, y = (own, self) if is_reflected else (self, own)
        apply = getattr(operator, op)
        text = _FORMS[op].format(x.text, y.text)
        return Formula(text, lambda sizes: apply(x.at(sizes), y.at(sizes)), self.trace)

    return method


def _literal(number: float) -> str:
    return repr(number) if isinstance(number, float) else f"{int(number)}L"


@dataclass(eq=False)
class Formula:
    text: str
    """In C++."""
    at: Callable[[Sizes], Any]
    trace: Trace | None = None

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __rsub__ = _method("sub"), _method("sub", is_reflected=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", is_reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", is_reflected=True)
    __rshift__ = _method("rshift")
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _method("eq"), _method("ne")

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        assert self.trace is not None
        holds = bool(self.at(self.trace.example))
        self.trace.assumed[self.text if holds else f"!{self.text}"] = (self, holds)
        return holds

    def __str__(self) -> str:
        return self.text


class Trace:
    """One run of some code on ``sizes``, whose branches go as they do for the ``example``."""

    def __init__(self, example: Sizes) -> None:
        self.example = example
        self.sizes = [Formula(f"s[{i}]", operator.itemgetter(i), self) for i in range(len(example))]
        self.assumed: dict[str, tuple[Formula, bool]] = {}
        """By their text in C++, in order: a later one may divide by what an earlier one checks."""

    def covers(self, sizes: Sizes) -> bool:
        return all(bool(x.at(sizes)) == holds for x, holds in self.assumed.values())
