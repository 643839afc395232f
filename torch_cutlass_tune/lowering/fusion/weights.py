"""A GEMM's quantised weight in the graph: its narrow codes, and their scales and shifts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ...core.calls import block_scales
from ...core.epilogue import DTYPE_BYTES, Input
from ...core.layouts import Layout
from ...core.weights import BLOCK, GROUP_SIZES, INT4, NARROW_BITS, Groups
from ..symbols import product, size_of
from .aten_ops import dtype_of
from .flow import (
    aten,
    base_of,
    has_contiguous_strides,
    is_contiguous,
    is_fusible,
    is_view,
    layout_of,
    may_be_mutated,
    op_of,
    shape_of,
    value_of,
)
from .readings import Reading, is_static
from .routing import ExpertWeight

_CAST = torch.ops.prims.convert_element_type
_GEMMS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_MAX_DEPTH = 16

# The arithmetic that may follow the cast, in order.
_FORMS: tuple[list[Any], ...] = ([], [aten.mul], [aten.sub, aten.mul], [aten.mul, aten.add])


@dataclass(frozen=True)
class ByteWeight:
    """8-bit codes, as ``(code - shift) * scale`` or ``code * scale + shift``."""

    codes: Reading
    work: frozenset[Node] = frozenset()
    """The nodes that widen it."""
    steps: tuple[tuple[Any, Reading], ...] = ()
    """Each op after the cast, with its other operand."""

    @classmethod
    def of(cls, matrix: Node) -> ByteWeight | None:
        weight = _traced(Reading.of(matrix), _MAX_DEPTH) if is_static(matrix) else None
        if weight is None or [op for op, _ in weight.steps] not in _FORMS:
            return None
        nodes = (*weight.work, weight.node, *(x.node for _, x in weight.steps))
        if any(may_be_mutated(base_of(x)) for x in nodes) or _is_written_anyway(matrix):
            return None
        is_readable = weight.matrix(layout_of(weight.node)) is not None
        has_scales = not weight.tensors or weight.groups([*map(layout_of, weight.tensors)])
        return weight if is_readable and has_scales else None

    @property
    def node(self) -> Node:
        return self.codes.node

    @property
    def column_scale(self) -> Reading | None:
        """A scale that is the same along K, and so can be applied to the product."""
        if len(self.steps) != 1 or dtype_of((scale := self.steps[0][1]).node) not in DTYPE_BYTES:
            return None
        return scale if as_row(scale, layout_of(scale.node)) else None

    @property
    def tensors(self) -> list[Node]:
        """The scales and any shifts, if the main loop has to apply them."""
        return [reading.node for reading in self._in_loop]

    def matrix(self, layout: Layout) -> Layout | None:
        """As the GEMM's B, given how the codes lie."""
        runs = self.codes.runs(layout)
        if runs is None or any(run.length > 1 and run.stride for run in runs):
            return None
        return replace(layout, shape=self.codes.shape, strides=tuple(run.stride for run in runs))

    def groups(self, layouts: Sequence[Layout]) -> Groups | None:
        """Given how ``tensors`` lie."""
        inputs, sizes = [], set()
        for reading, layout in zip(self._in_loop, layouts, strict=True):
            if (runs := reading.runs(layout)) is None:
                return None
            *batches, depth, columns = runs
            if any(run.stride for run in batches) or (columns.stride and columns.length > 1):
                return None
            sizes |= {depth.length} if depth.stride else set()
            inputs.append(Input(layout.dtype, (0, depth.stride, columns.stride), 1))
        if len(sizes) > 1:
            return None
        size = max(sizes, default=max(GROUP_SIZES))
        if size == 1 and inputs[0].strides[2]:  # no scale, but a wide weight under a narrow mask
            return None
        return Groups(size, (inputs[0],), (*inputs[1:],), self.steps[0][0] is aten.sub)

    @property
    def _in_loop(self) -> list[Reading]:
        steps = () if self.column_scale else self.steps
        return [reading for op, reading in sorted(steps, key=lambda step: step[0] is not aten.mul)]


@dataclass(frozen=True)
class Int4Weight:
    """The arguments of ``aten._weight_int4pack_mm``."""

    node: Node
    group_size: int
    scales_and_offsets: Node
    work: frozenset[Node] = frozenset()
    column_scale: None = None

    @classmethod
    def of(cls, gemm: Node) -> Int4Weight | None:
        """``None`` for arguments that torch refuses, which are left to it."""
        arguments: Any = gemm.args
        if len(arguments) != 4 or type(arguments[2]) is not int or arguments[2] < 1:
            return None
        a, words, size, both = arguments
        if not all(is_static(x) and is_contiguous(x) for x in (words, both)):
            return None
        weight = cls(words, size, both)
        k, n = weight.matrix(layout_of(words)).shape
        found = (shape_of(a)[1], shape_of(words)[2], k % size, shape_of(both), dtype_of(both))
        return weight if found == (k, 32, 0, (k // size, n, 2), dtype_of(a)) else None

    @property
    def tensors(self) -> list[Node]:
        return [self.scales_and_offsets] * 2

    def matrix(self, layout: Layout) -> Layout:
        tiles, runs, _, packing = layout.shape
        k, is_packed = 32 * runs * packing, layout.strides == layout_of(self.node).strides
        return Layout((k, 8 * tiles), (1, k), INT4, layout.aligned and is_packed)

    def groups(self, layouts: Sequence[Layout]) -> Groups | None:
        layout = layouts[0]
        if layout.strides != layout_of(self.scales_and_offsets).strides:
            return None
        scales = Input(layout.dtype, (0, 2 * layout.shape[1], 2), 1, aligned=layout.aligned)
        shifts = replace(scales, offset=1)
        return Groups(self.group_size, (scales,), (shifts,), packing=shape_of(self.node)[3])


@dataclass(frozen=True)
class BlockWeight:
    """An fp8 weight with a scale for each block, whose GEMM has such scales ``of_a`` too."""

    node: Node
    scales: Node
    a: Node
    of_a: Node
    is_transposed: bool = False
    """Whether it and its scales are given with K last."""
    work: frozenset[Node] = frozenset()
    column_scale: None = None

    @property
    def tensors(self) -> list[Node]:
        return [self.scales]

    def matrix(self, layout: Layout) -> Layout:
        return transposed(layout) if self.is_transposed else layout

    def groups(self, layouts: Sequence[Layout]) -> Groups | None:
        """Given how ``of_a`` and ``tensors`` lie."""
        found = self.layouts(layouts[0], layouts[1])
        return block_scales(found) if found else None

    def layouts(self, of_a: Layout, scales: Layout) -> dict[str, Layout] | None:
        """As ``_scaled_mm`` would take them. torchao's op reads A's scales in any dense shape."""
        a = layout_of(self.a)
        if self.is_transposed:
            m, count = a.shape[0], size_of((a.shape[1] + BLOCK - 1) // BLOCK)
            if not has_contiguous_strides(of_a) or product(of_a.shape) != product((m, count)):
                return None
            of_a = replace(of_a, shape=(m, count), strides=(count, 1))
        b, scale_b = self.matrix(layout_of(self.node)), self.matrix(scales)
        return {"a": a, "b": b, "scale_a": of_a, "scale_b": scale_b}


Weight = ByteWeight | Int4Weight | BlockWeight | ExpertWeight


def is_widened(matrix: Node) -> bool:
    """Whether it is computed from 8-bit codes, even if our kernels cannot read those instead."""
    return is_static(matrix) and _traced(Reading.of(matrix), _MAX_DEPTH) is not None


def transposed(layout: Layout) -> Layout:
    return replace(layout, shape=layout.shape[::-1], strides=layout.strides[::-1])


def as_row(scale: Reading, layout: Layout) -> Layout | None:
    """As a tensor that is broadcast to the product, if it is the same along K."""
    runs = scale.runs(layout)
    if runs is None or runs[-2].stride or any(run.stride and run.length > 1 for run in runs):
        return None
    shape = (size if run.stride else 1 for size, run in zip(scale.shape, runs, strict=True))
    return replace(layout, shape=tuple(shape), strides=tuple(run.stride for run in runs))


def _is_written_anyway(matrix: Node) -> bool:
    """Whether more than GEMMs read it, as when autograd saves it for the backward pass."""

    def has_other_reader(node: Node) -> bool:
        return any(
            has_other_reader(user) if is_view(user) else op_of(user) not in _GEMMS
            for user in node.users
        )

    return has_other_reader(base_of(matrix))


def _traced(reading: Reading | None, depth: int) -> ByteWeight | None:
    if reading is None or depth == 0:
        return None
    node, op = reading.node, op_of(reading.node)
    if dtype_of(node) in NARROW_BITS:  # codes that the graph computes would have to be stored
        return None if is_fusible(base_of(node)) else ByteWeight(reading)
    if op in (aten.mul, aten.add, aten.sub) and len(node.args) == 2 and not node.kwargs:
        if op is not aten.sub and not value_of(node).is_floating_point():
            return None
        for own, other in [node.args] if op is aten.sub else [node.args, node.args[::-1]]:
            weight, operand = _traced(reading.of_operand(own), depth - 1), reading.of_operand(other)
            if weight and operand and value_of(operand.node).device == value_of(node).device:
                source, work = _source(operand)
                return ByteWeight(
                    weight.codes, weight.work | work | {node}, (*weight.steps, (op, source))
                )
        return None
    weight = _traced(_before(reading), depth - 1)
    return weight and replace(weight, work=weight.work | {node})


def _source(reading: Reading) -> tuple[Reading, set[Node]]:
    """Of a scale or a shift, before it is cast or repeated, and the nodes that do that."""
    work = set()
    while before := _before(reading):
        work.add(reading.node)
        reading = before
    return reading, work


def _before(reading: Reading) -> Reading | None:
    """As Inductor does, this passes over the rounding of a cast between wide floats."""
    node = reading.node
    if not is_fusible(node):
        return None
    if op_of(node) is not _CAST:
        return reading.through_copy()
    before = reading.of_operand(node.args[0])
    if before is None:
        return None
    old, new = value_of(before.node).dtype, value_of(node).dtype
    if new.is_floating_point:
        return before if new.itemsize > 1 and not old.is_complex else None
    is_wider = new.is_signed and not new.is_complex and new.itemsize > old.itemsize
    return before if is_wider and not old.is_floating_point else None
