"""Follows a matrix back through views, copies and broadcasts, to where its elements lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from ...core.layouts import Layout
from .flow import aten, first_input, is_reshape, is_tensor, op_of, shape_of


class Digit(NamedTuple):
    """An index up to ``size``, of which each unit moves ``step`` along an axis of the matrix."""

    axis: int
    size: int
    step: int


class Run(NamedTuple):
    """Along one axis, each ``length`` neighbours are one element, ``stride`` from the next."""

    length: int
    stride: int


@dataclass(frozen=True)
class Reading:
    """How the tensor of ``node`` is spread over a matrix of the static ``shape``."""

    node: Node
    shape: tuple[int, ...]
    digits: tuple[tuple[Digit, ...], ...]
    """For each dimension of the tensor, outermost first."""

    @classmethod
    def of(cls, matrix: Node) -> Reading:
        shape = shape_of(matrix)
        digits = ((Digit(axis, size, 1),) * (size > 1) for axis, size in enumerate(shape))
        return cls(matrix, shape, tuple(digits))

    def through_copy(self) -> Reading | None:
        """That of its node's input, if the node only moves or repeats elements."""
        node, op = self.node, op_of(self.node)
        if op in (aten.expand, aten.clone):
            return self.of_operand(node.args[0])
        if op is aten.permute:
            dims: Any = node.args[1]
            order = sorted(range(len(dims)), key=lambda place: dims[place] % len(dims))
            return Reading(first_input(node), self.shape, tuple(self.digits[x] for x in order))
        if is_reshape(node) and is_static(source := first_input(node)):
            digits = _regrouped([x for own in self.digits for x in own], shape_of(source))
            return None if digits is None else Reading(source, self.shape, digits)
        return None

    def of_operand(self, operand: Any) -> Reading | None:
        """That of a tensor which is broadcast to its node's shape."""
        if not is_static(operand):
            return None
        sizes = shape_of(operand)
        own = zip(sizes, self.digits[len(self.digits) - len(sizes) :], strict=True)
        return Reading(operand, self.shape, tuple(digits * (size > 1) for size, digits in own))

    def runs(self, layout: Layout) -> list[Run] | None:
        """For each axis, if the tensor lies so. ``None`` if one has no such simple form."""
        placed = sorted(
            (digit.step, digit, stride * math.prod(x.size for x in own[place + 1 :]))
            for own, stride in zip(self.digits, layout.strides, strict=True)
            for place, digit in enumerate(own)
            if stride
        )
        runs = []
        for axis, size in enumerate(self.shape):
            moving = [(digit, stride) for _, digit, stride in placed if digit.axis == axis]
            run = Run(moving[0][0].step, moving[0][1]) if moving else Run(size, 0)
            is_even = all(stride * run.length == run.stride * x.step for x, stride in moving)
            if not is_even or run.length * math.prod(x.size for x, _ in moving) != size:
                return None
            runs.append(run)
        return runs


def is_static(node: Any) -> bool:
    if not is_tensor(node):
        return False
    value = node.meta["val"]
    return all(type(size) is int for size in (*value.shape, *value.stride()))


def _regrouped(digits: list[Digit], sizes: Sequence[int]) -> tuple[tuple[Digit, ...], ...] | None:
    """Deals them out from the innermost, and splits one that reaches into the next dimension."""
    found: list[tuple[Digit, ...]] = []
    for size in reversed(sizes):
        own: list[Digit] = []
        while size > 1:
            digit = digits.pop()
            taken = min(size, digit.size)
            if size % taken or digit.size % taken:
                return None
            if taken < digit.size:
                digits.append(Digit(digit.axis, digit.size // taken, digit.step * taken))
            own.insert(0, digit._replace(size=taken))
            size //= taken
        found.insert(0, tuple(own))
    return tuple(found)
