"""Writes the indexing around experts' GEMMs in the forms that ``routing.py`` looks for.

Each form computes the same as before. A kernel trusts its indices, so Inductor's code is left to
check them, and to wrap negative ones: the kernel is given ``arange(size)[indices]``.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ..symbols import product
from .aten_ops import constant_of, dtype_of
from .flow import (
    aten,
    base_of,
    detach_sizes,
    is_fusible,
    is_tensor,
    may_be_mutated,
    op_of,
    shape_of,
    substitute,
    value_of,
)
from .insertion import arange, call, cast, view
from .routing import CHECKED, GATHERED, GROUPED, INVERSE, picked_from, row_lookup
from .unsorting import write_return


def prepare(graph: Graph, *, fuses: bool) -> None:
    """Unless it ``fuses``, rows are moved as the graph has it."""
    detach_sizes(graph)
    for node in (x for x in graph.nodes if x.target in GROUPED):
        of_a, of_b = shape_of(node.args[0])[-1], shape_of(node.args[1])[-2]
        if of_a != of_b:  # tracing does not say that they are equal, as Inductor's lowering does
            V.graph.sizevars.check_equals(*map(sympy.sympify, (of_a, of_b)))
    grouped = [x for x in graph.nodes if x.target in GROUPED and len(shape_of(x)) == 2]
    batched = [x for x in graph.nodes if x.target is aten.bmm.default and _picks(x)]
    if not (grouped or batched):
        return
    batched = list(map(_with_picked_weight_last, batched))
    shapes = {(product(x[:-1]), x[-1]) for x in map(shape_of, (*grouped, *batched))}
    for node in list(graph.nodes) if fuses and grouped else ():
        if is_tensor(node) and shape_of(node) in shapes:
            write_return(node)

    gathers = {node.args[0] for node in grouped if fuses}
    picks, checks = {picked_from(node.args[1])[-1] for node in batched}, _Checks()
    for node in list(graph.nodes):
        if node in gathers:
            _write_gather(node, checks)
        elif (found := row_lookup(node)) and (
            node in picks or (shape_of(node) in shapes and _is_bias(node, *found))
        ):
            node.args = (found[0], [cast(node, checks.of(node, *found), torch.int64)])


def trust_inputs(excerpt: Graph) -> None:
    """It has these forms already, and the indices that it takes are checked."""
    for node in excerpt.find_nodes(op="placeholder"):
        node.meta[CHECKED] = True


class _Checks:
    """Checked indices, which are asked for in the graph's order, and shared where they are equal.

    They are int32. Inductor's code is given them as int64, or its offsets could overflow.
    """

    def __init__(self) -> None:
        self._known: dict[object, Node] = {}

    def of(self, user: Node, tensor: Node, indices: Node, mask: Node | None = None) -> Node:
        """They are -1 where there is a ``mask``."""
        if (key := (indices, shape_of(tensor)[0], mask)) not in self._known:
            places, shape = arange(user, tensor, torch.int32), value_of(indices).shape
            node = call(user, shape, torch.int32, aten.index.Tensor, places, [indices])
            if mask:
                options = {"dtype": torch.int32, "device": value_of(user).device}
                none = call(user, (), torch.int32, aten.full.default, [], -1, **options)
                flat = view(user, aten.squeeze.dim, mask, 1)
                node = call(user, shape, torch.int32, aten.where.self, flat, none, node)
            self._known[key], node.meta[CHECKED] = node, True
        return self._known[key]


def _write_gather(a: Any, checks: _Checks) -> None:
    """``x[indices]``, perhaps with rows that a mask sets to zero."""
    mask, zero, taken = a.args if a.target is aten.where.self else (None, a, a)
    if not (found := row_lookup(taken)) or len(shape_of(a)) != 2 or may_be_mutated(a):
        return
    if not all(user.target in GROUPED and a not in user.args[1:] for user in a.users):
        return
    if mask:
        is_zeroed = str(constant_of(zero)) == "0.0" and shape_of(mask) == (shape_of(a)[0], 1)
        is_alike = (dtype_of(a), shape_of(a)) == (dtype_of(taken), shape_of(taken))
        if not (is_zeroed and is_alike) or len(taken.users) > 1 or may_be_mutated(base_of(mask)):
            return
    sources = checks.of(a, *found, mask)
    taken.args, a.meta[GATHERED] = (found[0], [cast(a, sources, torch.int64)]), True
    if mask:
        a.prepend(taken)
        is_none = call(a, value_of(sources).shape, torch.bool, aten.lt.Scalar, sources, 0)
        a.update_arg(0, view(a, aten.unsqueeze.default, is_none, 1))


def _picks(bmm: Node) -> bool:
    a, b = bmm.args
    return a is not b and bool(picked_from(b) or (picked_from(a) and shape_of(b)[2] == 1))


def _with_picked_weight_last(bmm: Node) -> Node:
    """``weights[indices] @ column`` is a row times their transposes."""
    if picked_from(bmm.args[1]):
        return bmm
    (a, x), (batch, n, one) = bmm.all_input_nodes, value_of(bmm).shape
    row, weights = (view(bmm, aten.permute.default, own, [0, 2, 1]) for own in (x, a))
    turned = call(bmm, (batch, one, n), value_of(bmm).dtype, aten.bmm.default, row, weights)
    turned.meta = bmm.meta | turned.meta
    substitute(bmm, view(bmm, aten.unsqueeze.default, view(bmm, aten.squeeze.dim, turned, 1), 2))
    bmm.graph.erase_node(bmm)
    return turned


def _is_bias(lookup: Node, table: Node, indices: Node) -> bool:
    is_added = all(op_of(user) in (aten.add, aten.mul) for user in lookup.users)
    return is_added and not is_fusible(base_of(table)) and INVERSE not in indices.meta
