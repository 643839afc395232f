"""Writes the indexing around experts' GEMMs in the forms that ``routing.py`` looks for.

Each form computes the same as before. A kernel trusts its indices, so Inductor's code is left to
check them, and to wrap negative ones: the kernel is given ``arange(size)[indices]``.
"""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ...core.epilogue import ROUNDINGS
from ..symbols import product
from .aten_ops import constant_of, dtype_of
from .flow import (
    aten,
    base_of,
    detach_sizes,
    is_fusible,
    is_tensor,
    may_be_mutated,
    numel_of,
    op_of,
    shape_of,
    size_node,
    substitute,
    value_of,
)
from .routing import CHECKED, GATHERED, GROUPED, INVERSE, picked_from, row_lookup

_PUT = aten.index_put.default
_CAST, _IOTA = torch.ops.prims.convert_element_type.default, torch.ops.prims.iota.default


def prepare(graph: Graph, *, is_excerpt: bool) -> None:
    """An excerpt has these forms already, and its indices are checked."""
    for node in (x for x in graph.nodes if x.target in GROUPED):
        of_a, of_b = shape_of(node.args[0])[-1], shape_of(node.args[1])[-2]
        if of_a != of_b:  # tracing does not say that they are equal, as Inductor's lowering does
            V.graph.sizevars.check_equals(*map(sympy.sympify, (of_a, of_b)))
    grouped = [x for x in graph.nodes if x.target in GROUPED and len(shape_of(x)) == 2]
    batched = [x for x in graph.nodes if x.target is aten.bmm.default and _picks(x)]
    if is_excerpt:
        for node in graph.find_nodes(op="placeholder") if grouped else ():
            node.meta[CHECKED] = True
    if is_excerpt or not (grouped or batched):
        return
    detach_sizes(graph)
    for node in list(graph.nodes) if grouped else ():
        _write_return(node)
    for node in grouped:
        _write_gather(node.args[0])
    batched = list(map(_with_picked_weight_last, batched))
    picks = {picked_from(node.args[1])[-1] for node in batched}
    shapes = {(product(x[:-1]), x[-1]) for x in map(shape_of, (*grouped, *batched))}
    checked: dict[object, Node] = {}  # an expert's weights and its bias share theirs
    for node in list(graph.nodes):
        found = row_lookup(node)
        if found and (node in picks or (shape_of(node) in shapes and _is_bias(node, found[0]))):
            table, indices = found
            if (key := (indices, shape_of(table)[0])) not in checked:
                checked[key] = _checked(node, table, indices)
            node.args = (table, [checked[key]])


def _call(
    user: Node, shape: Any, dtype: torch.dtype, op: Any, /, *args: Any, **kwargs: Any
) -> Node:
    """Just before its ``user``. Its value is contiguous: tracing the op could add guards."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, args, kwargs)
    with value_of(user).fake_mode:  # type: ignore[attr-defined]
        node.meta = {"val": value_of(user).new_empty(shape, dtype=dtype)}
    node.meta |= {"custom": user.meta["custom"]} if "custom" in user.meta else {}
    return node


def _view(user: Node, op: Any, source: Node, argument: Any) -> Node:
    node = _call(user, (), value_of(source).dtype, op, source, argument)
    with value_of(source).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = op(value_of(source), argument)
    return node


def _arange(user: Node, tensor: Node, dtype: torch.dtype) -> Node:
    """As long as the tensor."""
    size: Any = value_of(tensor).shape[0]
    length = size if type(size) is int else size_node(user, size)
    options = {"dtype": dtype, "device": value_of(user).device, "requires_grad": False}
    return _call(user, (size,), dtype, _IOTA, length, start=0, step=1, **options)


def _checked(user: Node, tensor: Node, indices: Node) -> Node:
    places = _arange(user, tensor, torch.int32)
    node = _call(user, value_of(indices).shape, torch.int32, aten.index.Tensor, places, [indices])
    node.meta[CHECKED] = True
    return node


def _write_gather(a: Any) -> None:
    """``x[indices]``, perhaps with rows that a mask sets to zero."""
    mask, zero, taken = a.args if a.target is aten.where.self else (None, a, a)
    if GATHERED in a.meta or not (found := row_lookup(taken)) or may_be_mutated(a):
        return
    if not all(user.target in GROUPED and a not in user.args[1:] for user in a.users):
        return
    is_zeroed = str(constant_of(zero)) == "0.0" and len(taken.users) == 1
    if mask and not (
        is_zeroed and _kind(a) == _kind(taken) and shape_of(mask) == (shape_of(a)[0], 1)
    ):
        return
    sources, rows = _checked(a, *found), value_of(a).shape[:1]
    if mask:
        options = {"dtype": torch.int32, "device": value_of(a).device}
        none = _call(a, (), torch.int32, aten.full.default, [], -1, **options)
        flat = _view(a, aten.squeeze.dim, mask, 1)
        sources = _call(a, rows, torch.int32, aten.where.self, flat, none, sources)
        is_none = _call(a, rows, torch.bool, aten.lt.Scalar, sources, 0)
        a.update_arg(0, _view(a, aten.unsqueeze.default, is_none, 1))
        a.prepend(taken)
    taken.args, a.meta[GATHERED] = (found[0], [sources]), True


def _kind(node: Node) -> tuple[str, tuple[Any, ...]]:
    return dtype_of(node), shape_of(node)


def _picks(bmm: Node) -> bool:
    a, b = bmm.args
    return a is not b and bool(picked_from(b) or (picked_from(a) and shape_of(b)[2] == 1))


def _with_picked_weight_last(bmm: Node) -> Node:
    """``weights[indices] @ column`` is a row times their transposes."""
    if picked_from(bmm.args[1]):
        return bmm
    (a, x), (batch, n, one) = bmm.all_input_nodes, value_of(bmm).shape
    row, weights = (_view(bmm, aten.permute.default, own, [0, 2, 1]) for own in (x, a))
    turned = _call(bmm, (batch, one, n), value_of(bmm).dtype, aten.bmm.default, row, weights)
    turned.meta = bmm.meta | turned.meta
    substitute(bmm, _view(bmm, aten.unsqueeze.default, _view(bmm, aten.squeeze.dim, turned, 1), 2))
    bmm.graph.erase_node(bmm)
    return turned


def _is_bias(lookup: Node, table: Node) -> bool:
    is_added = all(op_of(user) in (aten.add, aten.mul) for user in lookup.users)
    return is_added and not is_fusible(base_of(table))


def _write_return(node: Any) -> None:
    """``y[inverse]``, which puts rows back that a sort has moved."""
    if node.target is not aten.index.Tensor or len(shape_of(node)) != 2 or len(node.args[1]) != 1:
        return
    rows, (inverse,) = node.args
    if shape_of(rows) != shape_of(node) or not (order := _inverted_by(inverse)):
        return
    places = _arange(inverse, order, torch.int64)
    written = _call(inverse, value_of(order).shape, torch.int64, _PUT, places, [order], places)
    written.meta[INVERSE] = True
    substitute(inverse, written)
    node.graph.erase_node(inverse)  # one that is written in place would keep work from moving
    if rows.target is aten.mul.Tensor and dtype_of(rows) in ROUNDINGS:
        _widen_factor(rows)


def _widen_factor(mul: Node) -> None:
    """Inductor may know the routing weights with more than 16 bits, and must then store them so."""
    for place, factor in enumerate(mul.args):
        if is_tensor(factor) and shape_of(factor) == (shape_of(mul)[0], 1) != shape_of(mul):
            shape, dtype = value_of(mul).shape, value_of(mul).dtype
            wide = _call(mul, value_of(factor).shape, torch.float32, _CAST, factor, torch.float32)
            exact = _call(mul, shape, torch.float32, aten.mul.Tensor, mul.args[1 - place], wide)
            mul.target, mul.args = _CAST, (exact, dtype)
            return


def _inverted_by(node: Any) -> Node | None:
    """The permutation of which it is the inverse, if the graph shows that."""
    order, counts = _sorted_by(node), True
    if node.target in (_PUT, aten.index_put_.default) and not any(node.args[3:]):
        blank, (order, *others), places = node.args[:3]
        is_blank = op_of(blank) in (aten.empty, aten.full) and len(blank.users) == 1
        counts = is_blank and not others and _is_arange(places, node)
    elif node.target is aten.scatter.src:
        order, counts = node.args[2], _is_arange(node.args[3], node)
    if not (counts and order and _sorted_by(order)) or _kind(node) != _kind(order):
        return None
    is_changed = may_be_mutated(node) or may_be_mutated(order, but_by=node)
    return None if is_changed or numel_of(order) == 0 else order


def _is_arange(places: Any, user: Node) -> bool:
    """As long as its user."""
    if places.target is not _IOTA or may_be_mutated(places, but_by=user):
        return False
    return (places.kwargs["start"], places.kwargs["step"], _kind(places)) == (0, 1, _kind(user))


def _sorted_by(node: Any) -> Node | None:
    """The vector of which it is the argsort."""
    if not is_tensor(node) or node.target is not operator.getitem or node.args[1] != 1:
        return None
    sort = node.args[0]
    return sort.args[0] if op_of(sort) is aten.sort and len(shape_of(node)) == 1 else None
