"""Rewrites the ways to put sorted rows back into the one that ``routing.Return`` looks for."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from ...core.epilogue import ROUNDINGS
from .aten_ops import dtype_of
from .flow import (
    arguments_of,
    aten,
    is_tensor,
    may_be_mutated,
    numel_of,
    op_of,
    shape_of,
    substitute,
    value_of,
)
from .insertion import CAST, IOTA, arange, call, cast
from .routing import INVERSE


def write_return(node: Any) -> None:
    """As ``rows[inverse]``, if it is that or ``blank[order] = rows``."""
    if found := _assignment(node):
        order, rows = found
        if _kind(rows) == _kind(node) and shape_of(order) == shape_of(node)[:1]:
            inverse, value = _inverse(node, order), value_of(node)
            _replace(node, call(node, value.shape, value.dtype, aten.index.Tensor, rows, [inverse]))
        return
    if node.target is not aten.index.Tensor or len(node.args[1]) != 1:
        return
    rows, (inverse,) = node.args
    if shape_of(rows) != shape_of(node):
        return
    if INVERSE not in inverse.meta:
        if (inverted := _inverted_by(inverse)) is None:
            return
        _replace(inverse, _inverse(inverse, inverted))
    if rows.target is aten.mul.Tensor and dtype_of(rows) in ROUNDINGS:
        _widen_factor(rows)


def _inverse(user: Node, order: Node) -> Node:
    places, put = arange(user, order, torch.int64), aten.index_put.default
    node = call(user, value_of(order).shape, torch.int64, put, places, [order], places)
    node.meta[INVERSE] = True
    return node


def _replace(old: Node, new: Node) -> None:
    """An assignment in place would stay although unused, and would keep work from moving."""
    substitute(old, new)
    old.graph.erase_node(old)


def _widen_factor(mul: Node) -> None:
    """Inductor may know the routing weights with more than 16 bits, and must then store them so."""
    arguments: Any = mul.args
    for factor, other in (arguments, arguments[::-1]):
        if is_tensor(factor) and shape_of(factor) == (shape_of(mul)[0], 1) != shape_of(mul):
            wide, value = cast(mul, factor, torch.float32), value_of(mul)
            exact = call(mul, value.shape, torch.float32, aten.mul.Tensor, other, wide)
            mul.target, mul.args = CAST, (exact, value.dtype)
            return


def _inverted_by(node: Any) -> Node | None:
    """The permutation of which it is the inverse, if the graph shows that."""
    if order := _sorted_by(node):
        is_inverse = not arguments_of(node.args[0]).get("descending")
        return order if is_inverse and _is_permutation(order, node) else None
    if not (found := _assignment(node)):
        return None
    order, places = found
    if places.target is not IOTA or not _kind(node) == _kind(order) == _kind(places):
        return None
    counts = (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    return order if counts and not may_be_mutated(places, but_by=node) else None


def _assignment(node: Any) -> tuple[Node, Node] | None:
    """The permutation and the values of ``blank[order] = values``, for a tensor made for that."""
    if node.target in (aten.index_put.default, aten.index_put_.default):
        blank, (order, *others), values = node.args[:3]
        if others or arguments_of(node).get("accumulate"):
            return None
    elif node.target is aten.scatter.src and len(shape_of(node)) == 1:
        blank, _, order, values = node.args
    else:
        return None
    is_blank = op_of(blank) in (aten.empty, aten.full) and len(blank.users) == 1
    return (order, values) if is_blank and _is_permutation(order, node) else None


def _is_permutation(order: Any, user: Node) -> bool:
    if _sorted_by(order) is None or numel_of(order) == 0:
        return False
    return not (may_be_mutated(user) or may_be_mutated(order, but_by=user))


def _sorted_by(node: Any) -> Node | None:
    """The vector of which it is the argsort."""
    if not is_tensor(node) or node.target is not operator.getitem or node.args[1] != 1:
        return None
    sort = node.args[0]
    return sort.args[0] if op_of(sort) is aten.sort and len(shape_of(node)) == 1 else None


def _kind(node: Node) -> tuple[str, tuple[Any, ...]]:
    return dtype_of(node), shape_of(node)
