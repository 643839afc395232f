"""Moves the transposition of a product's heads behind their rotation, norm and repeat.

Attention takes heads before tokens, so models transpose first. An epilogue writes the product's own
order, of which that is a view. The graph computes the same afterwards, fused or not.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch.fx import Node, map_arg

from . import insertion
from .aten_ops import dtype_of
from .flow import (
    aten,
    base_of,
    first_input,
    has_contiguous_strides,
    is_barrier,
    is_fusible,
    is_reshape,
    is_tensor,
    is_view,
    layout_of,
    may_be_mutated,
    numel_of,
    op_of,
    placement,
    shape_of,
    substitute,
    value_of,
    viewed_by,
)
from .gemms import GemmNode
from .head_shapes import before_repeat, copies_of, half_taken, halves_joined, has_heads, is_head_sum
from .insertion import CAST
from .translate import MAX_DEPTH, Frame

Order = tuple[int, ...]
"""The permutation that gives a node from its twin, which is in the product's order."""

_REACH = 8  # nodes from a GEMM to the view of its heads


def reorder(gemms: Iterable[GemmNode]) -> None:
    starts = {x: gemm.node for gemm in gemms for x in _views(gemm.result, gemm.shape[2], _REACH)}
    for start, gemm in starts.items():
        orders = {} if start._erased else _work_after(start)
        if any(halves_joined(x) or is_head_sum(x) or _repeated(x, orders) for x in orders):
            _hoist_operands(gemm, orders)
            _rewrite(start, orders)


def _views(node: Node, n: Any, reach: int) -> Iterator[Node]:
    """The first nodes, from this one on, that have heads."""
    if has_heads(node, n):
        yield node
        return
    for user in node.users if reach else ():
        if (is_reshape(user) or _is_pointwise(user)) and numel_of(user) == numel_of(node):
            yield from _views(user, n, reach - 1)


def _is_pointwise(node: Node) -> bool:
    if not (is_tensor(node) and is_fusible(node)) or node.is_impure() or op_of(node) is aten.clone:
        return False
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _work_after(start: Node) -> dict[Node, Order]:
    """The nodes that can be computed in the product's order, in the graph's order."""
    orders, waiting = {start: tuple(range(len(shape_of(start))))}, set(start.users)
    while waiting and len(orders) < MAX_DEPTH:
        waiting.remove(node := min(waiting))
        if order := _order_of(node, orders, shape_of(start)):
            orders[node] = order
        if order or is_view(node) or op_of(node) is aten.clone:  # on the way to a repeat
            waiting.update(node.users)
    # A view of a twin that lies otherwise could need a copy, or address other elements.
    moved = (
        x for x in orders if (base := base_of(x)) in orders and not _lies_in(base, orders[base])
    )
    readers = (reader for node in moved for reader in _readers_outside(node, orders))
    return orders if all(map(_takes_any_strides, readers)) else {}


def _order_of(node: Node, orders: Mapping[Node, Order], frame: Frame) -> Order | None:
    if not is_tensor(node) or may_be_mutated(node):
        return None
    if whole := _repeated(node, orders):
        return orders[whole]
    sources = [viewed_by(node)] if is_view(node) else node.all_input_nodes
    if len(found := {orders[x] for x in sources if x in orders}) != 1:
        return None
    (order,), dims = found, cast(list[int], node.args[-1])
    if op_of(node) is aten.permute:
        order = tuple(order[dim] for dim in dims)
    elif parts := halves_joined(node):
        order = order if all(x in orders for x in parts) else ()
    elif half_taken(node) is None and not (is_head_sum(node) or _is_pointwise(node)):
        return None
    is_last_kept = order[-1:] == (len(frame) - 1,)
    has_rows = shape_of(node)[:-1] == tuple(frame[dim] for dim in order[:-1])
    return order if is_last_kept and has_rows else None


def _repeated(node: Node, orders: Mapping[Node, Order]) -> Node | None:
    """The node whose heads it has several times each, as a reshape of a copy of an expansion."""
    if not is_reshape(node) or op_of(copy := first_input(node)) is not aten.clone:
        return None
    if (order := orders.get(whole := before_repeat(copy))) is None or len(copy.users) > 1:
        return None
    shape, dim = list(shape_of(whole)), order.index(len(order) - 2)
    shape[dim] *= copies_of(copy, whole, dim)
    is_repeat = shape_of(node) == tuple(shape)
    return whole if is_repeat and all(map(_takes_any_strides, node.users)) else None


def _lies_in(node: Node, order: Order) -> bool:
    layout, dims = layout_of(node), _inverse(order)
    shape, strides = (tuple(sizes[dim] for dim in dims) for sizes in (layout.shape, layout.strides))
    return has_contiguous_strides(replace(layout, shape=shape, strides=strides))


def _readers_outside(node: Node, orders: Mapping[Node, Order]) -> Iterator[Node]:
    """Its users, but for those that only lead to the twins' nodes, as a split or a repeat does."""
    for user in node.users:
        is_on_the_way = user.users and (is_view(user) or op_of(user) is aten.clone)
        if user not in orders and not (is_on_the_way and not any(_readers_outside(user, orders))):
            yield user


def _takes_any_strides(user: Node) -> bool:
    is_lazy = is_fusible(user) and not (is_view(user) or "as_strided" in str(user.target))
    return user.op == "output" or _is_attention(user) or is_lazy


def _is_attention(node: Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product")


def _inverse(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _hoist_operands(gemm: Node, orders: Mapping[Node, Order]) -> None:
    """Inductor sinks the kernels that make the angles to their first use, just after the GEMM."""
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
        if node.users:
            _hand_over(node, twins[node], orders[node])
        _erase_unused(node, orders)


def _twin_of(node: Node, twins: Mapping[Node, Node], orders: Mapping[Node, Order]) -> Node:
    value, inverse = value_of(node), _inverse(orders[node])
    shape = [value.shape[dim] for dim in inverse]
    if whole := _repeated(node, orders):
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
    """Attention takes any strides. Inductor gives other users those that were traced."""
    view = insertion.view(node, aten.permute.default, twin, list(order))
    for user in [*filter(_is_attention, node.users)]:
        user.replace_input_with(node, view)
    if node.users:
        as_traced = insertion.view(node, aten.permute.default, twin, list(order))
        as_traced.meta = dict(node.meta)
        substitute(node, as_traced)
    if not view.users:
        node.graph.erase_node(view)


def _erase_unused(node: Node, kept: Container[Node]) -> None:
    """It, and what only it has read."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not (source.users or source._erased or source in kept) and is_fusible(source):
            _erase_unused(source, kept)
