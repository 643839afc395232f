"""Moves the transposition of a product's heads behind their rotation, norm and repeat.

Attention takes heads before tokens, so models transpose first. An epilogue writes the product's own
order, of which that is a view. The graph computes the same afterwards, fused or not.

A node's *twin* is a new node with the same values, in the product's order.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..ownership import placement
from . import insertion
from .aten_ops import dtype_of
from .flow import (
    aten,
    base_of,
    erase_unused,
    first_input,
    is_barrier,
    is_fusible,
    is_tensor,
    may_be_mutated,
    op_of,
    shape_of,
    substitute,
    value_of,
    viewed_by,
)
from .gemms import GemmNode
from .head_shapes import half_taken, halves_joined, is_head_sum
from .head_work import Order, inverse_of, is_attention, repeated, views_of_heads, work_after
from .insertion import CAST


def reorder(gemms: Iterable[GemmNode]) -> None:
    starts = {x: gemm.node for gemm in gemms for x in views_of_heads(gemm.result, gemm.shape[2])}
    for start, gemm in starts.items():
        orders = {} if start._erased else work_after(start)
        if any(halves_joined(x) or is_head_sum(x) or repeated(x, orders) for x in orders):
            _hoist_operands(gemm, orders)
            _rewrite(start, orders)


def _hoist_operands(gemm: Node, orders: Mapping[Node, Order]) -> None:
    """Moves the code for cosines and sines, which Inductor puts after the GEMM, before it."""
    behind, apart, node, last = {gemm}, list[Node](), gemm.next, max(orders)
    while node < last and not is_barrier(node) and placement(node) == placement(gemm):
        if behind.isdisjoint(node.all_input_nodes):
            apart.append(node)
        else:
            behind.add(node)
        node = node.next
    needed = {x for node in [*orders][1:] for x in node.all_input_nodes}
    for node in reversed(apart):
        needed.update(node.all_input_nodes if node in needed else ())
    for node in filter(needed.__contains__, apart):
        gemm.prepend(node)


def _rewrite(start: Node, orders: Mapping[Node, Order]) -> None:
    twins = {start: start}
    for node in [*orders][1:]:
        twins[node] = _twin_of(node, twins, orders)
    for node in reversed([*orders][1:]):
        _hand_over(node, twins[node], orders[node])
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        erase_unused(sources, lambda x: x not in orders and is_fusible(x))


def _twin_of(node: Node, twins: Mapping[Node, Node], orders: Mapping[Node, Order]) -> Node:
    value, inverse = value_of(node), inverse_of(orders[node])
    shape = [value.shape[dim] for dim in inverse]
    if whole := repeated(node, orders):
        *leading, heads, size = value_of(twins[whole]).shape
        spread = [*leading, heads, shape[-2] // heads, size]
        new = insertion.view(node, aten.unsqueeze.default, twins[whole], len(leading) + 1)
        new = insertion.view(node, aten.expand.default, new, [*[-1] * len(leading), *spread[-3:]])
        contiguous = {"memory_format": torch.contiguous_format}
        new = insertion.call(node, spread, value.dtype, aten.clone.default, new, **contiguous)
        sizes = insertion.sizes(node, shape)
        return insertion.call(node, shape, value.dtype, aten.reshape.default, new, sizes)
    if op_of(node) is aten.permute:
        return twins[first_input(node)]
    if (half := half_taken(node)) is not None:
        bounds = half * shape[-1], (half + 1) * shape[-1]
        return insertion.view(node, aten.slice.Tensor, twins[viewed_by(node)], -1, *bounds)
    args, kwargs = map_arg(
        (node.args, node.kwargs), lambda x: twins.get(x) or _operand(node, x, inverse)
    )
    twin = insertion.call(node, shape, value.dtype, node.target, *args, **kwargs)
    twin.meta = node.meta | twin.meta
    return twin


def _operand(user: Node, node: Node, inverse: list[int]) -> Node:
    """In the product's order. A cast from float32 comes last, so that a kernel need not round."""
    if not (is_tensor(node) and shape_of(node)):
        return node
    source, views = node, list[tuple[Any, ...]]()
    while op_of(source) in (aten.unsqueeze, aten.permute, aten.slice) and not source.kwargs:
        source, views = first_input(source), [(source.target, *source.args[1:]), *views]
    is_cast = source.target is CAST and dtype_of(first_input(source)) == "float32"
    is_cast = is_cast and not any(map(may_be_mutated, (source, base_of(first_input(source)))))
    new, views = (first_input(source), views) if is_cast else (node, [])
    views += [(aten.unsqueeze.default, 0)] * (len(inverse) - len(shape_of(node)))
    for op, *arguments in [*views, (aten.permute.default, inverse)]:
        new = insertion.view(user, op, new, *arguments)
    if is_cast:
        new = insertion.cast(user, new, value_of(node).dtype)
        new.meta = source.meta | new.meta
    return new


def _hand_over(node: Node, twin: Node, order: Order) -> None:
    """Gives the node's users a view of its twin. All but attention get the traced strides."""
    if attentions := [*filter(is_attention, node.users)]:
        view = insertion.view(node, aten.permute.default, twin, list(order))
        for user in attentions:
            user.replace_input_with(node, view)
    if node.users:
        as_traced = insertion.view(node, aten.permute.default, twin, list(order))
        as_traced.meta = dict(node.meta)
        substitute(node, as_traced)
