"""Turns the nodes after a GEMM into the steps and side inputs of an epilogue."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch._inductor import config
from torch.fx import Node

from ...core.epilogue import DTYPE_BYTES, Heads, Input
from ...core.layouts import Layout
from ..symbols import Size, product, size_at
from . import aten_ops
from .aten_ops import Steps, UnknownError, constant_of, dtype_of
from .flow import (
    Flow,
    base_of,
    first_input,
    is_contiguous,
    is_fusible,
    is_reshape,
    is_size,
    is_stored,
    is_tensor,
    is_view,
    layout_of,
    numel_of,
    shape_of,
    value_of,
    viewed_by,
)
from .gemms import GemmNode
from .insertion import CAST
from .products import Products
from .readings import Reading
from .rounding import Rounding
from .routing import checked_lookup
from .weights import as_row

MAX_DEPTH = 64
"""Of a chain. Each link takes several of Python's frames."""

Frame = tuple[Size, ...]
"""The shape, of as many elements as the product, to which a tensor is broadcast."""

Half = int | None
"""Which half is meant, of a tensor that is twice as wide as the output."""


@dataclass(frozen=True)
class Side:
    node: Node
    frame: Frame
    half: Half
    reading: Reading | None = None
    """For the scale of a weight's columns, which is spread over the weight and not the frame."""
    has_one_for: Literal["row", "expert"] | None = None
    """For a scale of experts in fp8, whose first dimension counts those."""
    lookup: Node | None = None
    """For a table: the row of it that each row of the product takes."""
    width: int = 0
    """If it is the same for all heads: its number of columns, the last size of the frame."""

    @property
    def is_broadcast(self) -> bool:
        return bool(self.has_one_for or self.lookup) or numel_of(self.node) != product(self.frame)

    def as_input(self, layout: Layout, products: Products) -> Input | None:
        batch, m, n = products.shape
        _, row, col = layout.as_operand().strides
        found: Input | None
        if self.lookup:
            found = Input(layout.dtype, (0, row, col), layout.shape[0])
        elif self.width:
            found = _for_one_head(layout, self.frame, batch, m)
        elif self.has_one_for:
            found = Input(
                layout.dtype, (0, col, 0) if self.has_one_for == "row" else (row, 0, col), m
            )
        else:
            own = as_row(self.reading, layout) if self.reading else layout
            width = n if self.half is None else 2 * n
            found = own.as_side(self.frame, batch, m, width) if own else None
        if found is None or self.half is None:
            return found
        outer, row, col = found.strides
        if products.alternates:
            return replace(found, strides=(outer, row, 2 * col), offset=product((self.half, col)))
        return replace(found, offset=product((self.half, n, col)))


def _for_one_head(layout: Layout, frame: Frame, batch: Size, m: Size) -> Input | None:
    if layout.as_operand().strides[1] != 0:
        return None
    shape, strides = (x[:-2] + x[-1:] for x in (layout.shape, layout.strides))
    own = replace(layout, shape=shape, strides=strides)
    return own.as_side(frame[:-2] + frame[-1:], batch, m, frame[-1])


@dataclass(frozen=True)
class GraphFacts:
    flow: Flow
    rounding: Rounding
    kept: set[Node]
    """What earlier fused kernels write."""


class Translator:
    """``members`` depend on the products."""

    def __init__(self, products: Products, members: Collection[Node], facts: GraphFacts) -> None:
        self.steps = Steps()
        self.sides: list[Side] = []
        self.absorbed: set[Node] = set()
        """Work on the side inputs that the epilogue does too."""
        self._products, self._members = products, members
        self._flow, self._rounding, self._kept = facts.flow, facts.rounding, facts.kept
        self._first = products.gemms[0].anchor
        self._places: dict[tuple[Node, Frame, Half], int] = {}
        self._depth = 0

    def places(self, member: Node) -> tuple[int, ...]:
        """One step, or one for each half. Raises ``UnknownError``."""
        is_wide = numel_of(member) != self._products.numel
        return tuple(self._in_own_frame(member, half) for half in ((0, 1) if is_wide else (None,)))

    def takes(self, member: Node) -> bool:
        """Whether the epilogue can compute it."""
        if not is_tensor(member):  # a split into halves
            return bool(member.users) and None not in map(self._half_taken_by, member.users)
        if not (self._has_size_of_member(member) and (is_view(member) or is_contiguous(member))):
            return False
        try:
            self.places(member)
        except UnknownError:
            return False
        return True

    def can_write(self, member: Node) -> bool:
        return True

    def is_statistic(self, member: Node) -> bool:
        """Whether it reduces rows, which is then never left to Inductor."""
        return False

    def in_launch_order(self, written: Sequence[Node]) -> tuple[Node, ...]:
        """Raises ``UnknownError`` if no kernel can write them all."""
        return tuple(written)

    def heads(self, written: Sequence[Node]) -> Heads | None:
        return None

    def _half_taken_by(self, node: Node) -> int | None:
        return self._products.half_taken_by(node)

    def _has_size_of_member(self, node: Node) -> bool:
        return numel_of(node) in (self._products.numel, 2 * self._products.numel)

    def _in_own_frame(self, node: Node, half: Half) -> int:
        return self._place(node, shape_of(node), half)

    def _place(self, node: Node, frame: Frame, half: Half) -> int:
        if not is_tensor(node) or self._depth > MAX_DEPTH:
            raise UnknownError
        if numel_of(node) == product(frame):
            frame = shape_of(node)
        elif node in self._members:
            raise UnknownError  # the product itself would be broadcast
        if (node, frame, half) not in self._places:
            self._depth += 1
            try:
                translate = self._member if node in self._members else self._outsider
                self._places[node, frame, half] = translate(node, frame, half)
            finally:
                self._depth -= 1
        return self._places[node, frame, half]

    def _member(self, node: Node, frame: Frame, half: Half) -> int:
        for index, gemm in enumerate(self._products.gemms):
            if node is gemm.result:
                return self._result(gemm, half or index, half)
        if (taken := self._products.half_taken_by(node)) is not None:
            return self._in_own_frame(viewed_by(node), taken)
        if self._products.is_glu(node):
            value, gate = (self._in_own_frame(first_input(node), half) for half in (0, 1))
            return self.steps.add("mul", value, self.steps.add("sigmoid", gate))
        if half is not None and (parts := self._products.halves_joined_by(node)):
            return self._in_own_frame(parts[half], None)
        return self._computed(node, frame, half)

    def _result(self, gemm: GemmNode, product: int, half: Half) -> int:
        steps, frame = self.steps, shape_of(gemm.node)
        place = steps.scaled(steps.source("product", product), gemm.call.alpha)
        if gemm.weight and (reading := gemm.weight.column_scale):
            place = steps.add("mul", place, self._side(Side(reading.node, frame, half, reading)))
        for scale, each in zip(gemm.scales, ("row", "expert"), strict=False):
            side = Side(scale, frame, half, has_one_for=each)  # type: ignore[arg-type]
            own = self._side(side) if gemm.experts else self._place(scale, frame, half)
            place = steps.add("mul", place, own)
        if gemm.bias is not None:
            bias = steps.rounded(self._place(gemm.bias, frame, half), dtype_of(gemm.bias))
            place = steps.add("add", place, steps.scaled(bias, gemm.call.beta))
        if gemm.addition:
            for addend in gemm.addition.addends:
                own = self._place(addend.node, addend.frame, half)
                own = steps.rounded(own, dtype_of(addend.node)) if addend.is_bias else own
                place = steps.add("add", place, steps.scaled(own, addend.factor))
            return place
        # As if it had gone through memory, so that results do not depend on who won.
        return steps.rounded(place, gemm.call.out_dtype)

    def _computed(self, node: Node, frame: Frame, half: Half) -> int:
        if is_reshape(node) and shape_of(node) == frame:
            return self._place(first_input(node), frame, half)
        place = aten_ops.translate(node, self.steps, lambda arg: self._place(arg, frame, half))
        return (
            self.steps.rounded(place, dtype_of(node)) if config.emulate_precision_casts else place
        )

    def _outsider(self, node: Node, frame: Frame, half: Half) -> int:
        flow = self._flow
        if (constant := constant_of(node)) is not None:
            self.absorbed.add(node)
            return self.steps.constant(constant)
        if not flow.are_ready_before([node], self._first):
            raise UnknownError  # it is not there yet when the GEMM runs
        if (place := self._looked_up(node, frame, half)) is not None:
            return place
        if self._is_worth_absorbing(node, frame):
            before = len(self.steps.texts), list(self.sides), set(self.absorbed), dict(self._places)
            try:
                place = self._computed(node, frame, half)
            except UnknownError:
                self.steps.truncate(before[0])
                self.sides, self.absorbed, self._places = before[1:]
            else:
                self.absorbed.add(node)
                return place
        return self._side(Side(node, frame, half))

    def _looked_up(self, node: Node, frame: Frame, half: Half) -> int | None:
        """If the node is a row of a table for each row of experts. All tables share one lookup."""
        if self._products.gemms[0].problem.routing not in ("rows", "picked"):
            return None
        (batch, m, n), found = self._products.shape, checked_lookup(node)
        if not found or any(side.lookup not in (None, found.indices) for side in self.sides):
            return None
        if not shape_of(node) == frame == (product((batch, m)), n if half is None else 2 * n):
            return None
        place = self._side(Side(found.table, frame, half, lookup=found.indices))
        self.absorbed |= found.work
        return place

    def _side(self, side: Side) -> int:
        node, base = side.node, base_of(side.node)
        if (
            dtype_of(node) not in DTYPE_BYTES
            or value_of(node).device != value_of(self._first).device
        ):
            raise UnknownError
        if side.as_input(layout_of(node), self._products) is None:
            raise UnknownError
        # Such a matrix, like dropout's noise, would be written to memory for our sake alone.
        if self._is_lazy(base) and not self._is_early(base) and self._is_large(base):
            raise UnknownError
        is_bias = any(node in gemm.biases for gemm in self._products.gemms)  # stored in any case
        if self._is_lazy(base) and not is_bias and not self._rounding.may_read(base):
            raise UnknownError
        self.sides.append(side)
        return self.steps.source("side", len(self.sides) - 1, dtype_of(node))

    def _is_worth_absorbing(self, node: Node, frame: Frame) -> bool:
        if is_view(node):
            return is_reshape(node) and shape_of(node) == frame
        if not self._is_lazy(node) or self._flow.stretch[node] != self._flow.stretch[self._first]:
            return False
        has_wide_source = node.target is CAST and dtype_of(first_input(node)) == "float32"
        may_lose_bits = has_wide_source or node in self._rounding.streams
        if may_lose_bits and not self._rounding.may_read(node):
            return True
        # Otherwise a residual would be summed anew from all the layers before it.
        return not self._is_early(node) or self._has_one_large_source(node)

    def _is_lazy(self, node: Node) -> bool:
        """Whether it may not be in memory when the GEMM runs."""
        is_our_bias = len(node.users) == 1 and any(node in x.biases for x in self._products.gemms)
        is_stored_early = self._is_early(node) and is_stored(node) and not is_our_bias
        is_written = node in self._kept or is_stored_early
        return is_fusible(node) and not is_written

    def _is_early(self, node: Node) -> bool:
        """Whether something needs it before the GEMM anyway."""
        return self._flow.first_kernel_after[node] <= self._flow.place[self._first]

    def _is_large(self, node: Node) -> bool:
        if not is_tensor(node):
            return not is_size(node)
        return size_at(numel_of(node)) >= size_at(self._products.numel)

    def _has_one_large_source(self, node: Node) -> bool:
        waiting, seen, sources = [node], {node}, 0
        while waiting and sources < 2 and len(seen) <= MAX_DEPTH:
            node = waiting.pop()
            if self._is_lazy(node):
                inputs = {base_of(x) for x in node.all_input_nodes} - seen
                waiting += filter(self._is_large, inputs)
                seen |= inputs
            else:
                sources += 1
        return not waiting and sources < 2
