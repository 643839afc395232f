"""Translates work that reads across the heads of a product: their rotation, norms and repeats."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch.fx import Node

from ...core.epilogue import HEAD_OPS, Heads, Step
from .aten_ops import UnknownError, dtype_of
from .flow import aten, first_input, is_tensor, layout_of, numel_of, op_of, shape_of, viewed_by
from .head_shapes import before_repeat, copies_of, half_taken, halves_joined, has_heads, is_head_sum
from .products import Products
from .translate import Frame, GraphFacts, Half, Side, Translator


def with_heads(products: Products, members: Collection[Node]) -> Products | None:
    """If one of the members views a lone GEMM's columns as heads."""
    gemm, *others = products.gemms
    if others or products.stacked or not gemm.may_combine:
        return None
    view = next((node for node in members if has_heads(node, products.shape[2])), None)
    return replace(products, head_frame=shape_of(view)) if view else None


class HeadTranslator(Translator):
    """A member may also be half of each head, one number for each, or a repeat of each.

    A half is translated for a column in a given ``half`` of the head. Such a column reads the
    other half as its partner.
    """

    def __init__(self, products: Products, members: Collection[Node], facts: GraphFacts) -> None:
        super().__init__(products, members, facts)
        self._frame = products.head_frame
        self._size = self._frame[-1]

    def places(self, member: Node) -> tuple[int, ...]:
        if self._copies(member):
            member = before_repeat(member)
        return (self._in_own_frame(member, 0 if self._width(member) == self._size // 2 else None),)

    def can_write(self, member: Node) -> bool:
        return not is_tensor(member) or self._width(member) not in (1, self._size // 2)

    def in_launch_order(self, written: Sequence[Node]) -> tuple[Node, ...]:
        if sum(self._copies(node) > 0 for node in written) > 1:
            raise UnknownError
        return tuple(sorted(written, key=self._copies))

    def heads(self, written: Sequence[Node]) -> Heads:
        widths = tuple(side.width for side in self.sides)
        return Heads(self._size, widths, self._copies(written[-1]) or 1)

    def _half_taken_by(self, node: Node) -> int | None:
        return (
            half_taken(node) if is_tensor(node) and self._width(node) == self._size // 2 else None
        )

    def _has_size_of_member(self, node: Node) -> bool:
        is_whole = numel_of(node) == self._products.numel
        return is_whole or not self.can_write(node) or self._copies(node) > 0

    def _width(self, node: Node) -> object:
        """Its last size, if the others are the frame's."""
        shape = shape_of(node)
        return shape[-1] if shape[:-1] == self._frame[:-1] else None

    def _copies(self, node: Node) -> int:
        """0 unless it repeats each head of a member."""
        if op_of(node) not in (aten.clone, aten.expand):
            return 0
        whole = before_repeat(node)
        is_ours = whole in self._members and is_tensor(whole) and shape_of(whole) == self._frame
        return copies_of(node, whole, -2) if is_ours else 0

    def _place(self, node: Node, frame: Frame, half: Half) -> int:
        if node in self._members and is_tensor(node):
            if self._copies(node):
                raise UnknownError
            if self._width(node) == 1 and frame[:-1] == self._frame[:-1]:
                frame, half = shape_of(node), None
        return super()._place(node, frame, half)

    def _member(self, node: Node, frame: Frame, half: Half) -> int:
        steps = self.steps
        if (taken := self._half_taken_by(node)) is not None:
            whole = self._in_own_frame(viewed_by(node), None)
            return whole if taken == half else steps.add("partner", whole)
        if shape_of(node) == self._frame and (parts := halves_joined(node)):
            return steps.add("halves", *(self._in_own_frame(parts[x], x) for x in (0, 1)))
        if is_head_sum(node) and shape_of(first_input(node)) == self._frame:
            summand = self._in_own_frame(first_input(node), None)
            if any(Step.parse(text).op in HEAD_OPS for text in steps.texts):
                raise UnknownError  # a kernel makes one pass for a sum, before any other such step
            total = steps.add("head_sum", summand)
            return steps.scaled(total, 1 / self._size if op_of(node) is aten.mean else 1)
        return super()._member(node, frame, half)

    def _side(self, side: Side) -> int:
        has_rows_of_heads = side.frame[:-1] == self._frame[:-1]
        if has_rows_of_heads and side.frame[-1] == 1:
            raise UnknownError
        is_half = side.half is not None
        if is_half or not side.as_input(layout_of(side.node), self._products):
            if not has_rows_of_heads:
                raise UnknownError
            side = replace(side, half=None, width=side.frame[-1])
        if side in self.sides:  # as both halves may read it
            return self.steps.source("side", self.sides.index(side), dtype_of(side.node))
        return super()._side(side)
