"""Finds the work on a product's heads that could be done before they are transposed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from .flow import (
    arguments_of,
    aten,
    base_of,
    first_input,
    has_contiguous_strides,
    is_fusible,
    is_reshape,
    is_tensor,
    is_view,
    layout_of,
    may_be_mutated,
    numel_of,
    op_of,
    shape_of,
    viewed_by,
)
from .head_shapes import before_repeat, copies_of, half_taken, halves_joined, has_heads, is_head_sum
from .insertion import CAST
from .translate import MAX_DEPTH, Frame

Order = tuple[int, ...]
"""The permutation that gives a node from its twin: the same values, in the product's order."""

_REACH = 8  # nodes from a GEMM to the view of its heads


def views_of_heads(node: Node, n: Any, reach: int = _REACH) -> Iterator[Node]:
    """The first nodes, from this one on, that have heads."""
    if has_heads(node, n):
        yield node
        return
    for user in node.users if reach else ():
        if (is_reshape(user) or _is_pointwise(user)) and numel_of(user) == numel_of(node):
            yield from views_of_heads(user, n, reach - 1)


def _is_pointwise(node: Node) -> bool:
    if not (is_tensor(node) and is_fusible(node)) or node.is_impure() or op_of(node) is aten.clone:
        return False
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def work_after(start: Node) -> dict[Node, Order]:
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
    if whole := repeated(node, orders):
        return orders[whole]
    sources = [viewed_by(node)] if is_view(node) else node.all_input_nodes
    if len(found := {orders[x] for x in sources if x in orders}) != 1:
        return None
    (order,) = found
    if op_of(node) is aten.permute:
        order = tuple(order[dim] for dim in arguments_of(node)["dims"])
    elif parts := halves_joined(node):
        order = order if all(x in orders for x in parts) else ()
    elif half_taken(node) is None and not (is_head_sum(node) or _is_pointwise(node)):
        return None
    is_last_kept = order[-1:] == (len(frame) - 1,)
    has_rows = shape_of(node)[:-1] == tuple(frame[dim] for dim in order[:-1])
    return order if is_last_kept and has_rows else None


def repeated(node: Node, orders: Mapping[Node, Order]) -> Node | None:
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
    layout, dims = layout_of(node), inverse_of(order)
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
    return user.op == "output" or is_attention(user) or is_lazy


def is_attention(node: Node) -> bool:
    return str(node.target).startswith("aten._scaled_dot_product")


def inverse_of(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
