"""What a graph's nodes are to Inductor, and what must run before and after each."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Graph, Node

from ...core.layouts import Layout

aten = torch.ops.aten

# These are lowered to kernels of their own, though Inductor lists them nowhere as such.
_GEMMS = (aten.addmm, aten.baddbmm, aten._scaled_mm)

_RESHAPES = {aten.reshape, aten.view, aten._unsafe_view, aten.alias}
_RESHAPES |= {aten.squeeze, aten.unsqueeze, aten.expand}


def op_of(node: Node) -> Any:
    """Whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target)


def value_of(node: Any) -> torch.Tensor:
    """The fake tensor of a node for which ``is_static`` holds."""
    value: torch.Tensor = node.meta["val"]
    return value


def layout_of(node: Node) -> Layout:
    return Layout.of(value_of(node))


def is_static(node: Any) -> bool:
    """Whether it is an ordinary tensor whose sizes and strides are known."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg())
        and all(type(x) is int for x in (*value.shape, *value.stride(), value.storage_offset()))
    )


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first_input(node))
    return op_of(node) is aten._unsafe_view or getattr(node.target, "is_view", False)


def is_reshape(node: Node) -> bool:
    """Whether it gives the same elements in the same order."""
    if op_of(node) not in _RESHAPES or not is_static(node) or not is_static(node.args[0]):
        return False
    new, old = value_of(node), value_of(node.args[0])
    return new.numel() == old.numel() and new.dtype == old.dtype


def is_fusible(node: Node) -> bool:
    """Whether Inductor writes its code, and so can merge it with its neighbours."""
    if node.target is operator.getitem:
        return is_fusible(first_input(node))
    if not isinstance(node.target, torch._ops.OpOverload) or "should_fallback" in node.meta:
        return False
    # A copy into an input is the tail of a pointwise kernel too.
    if node.target._schema.is_mutable and node.target is not aten.copy_.default:
        return False
    return (
        node.target in lowering.lowerings
        and node.target not in lowering.fallbacks
        and node.target not in lowering.needs_realized_inputs
        and op_of(node) not in _GEMMS
        and node.target.namespace in ("aten", "prims")
    )


def is_stored(node: Node) -> bool:
    """Whether it must lie in memory, for another kernel or for the caller."""
    return any(is_stored(user) if is_view(user) else not is_fusible(user) for user in node.users)


def viewed_by(view: Node) -> Node:
    source = first_input(view)
    return first_input(source) if view.target is operator.getitem else source


def base_of(node: Node) -> Node:
    while is_view(node):
        node = viewed_by(node)
    return node


def placement(node: Node) -> tuple[object, object]:
    """The stream and the memory pool that the user has put it in, if any."""
    annotations = node.meta.get("custom", {})
    return annotations.get("stream"), annotations.get("mempool")


def _is_barrier(node: Node) -> bool:
    if node.op != "call_function":
        return False
    return isinstance(node.target, torch._ops.HigherOrderOperator) or node.is_impure(False)


def may_be_mutated(node: Node) -> bool:
    """If so, its op does not tell its value: readers after the mutation still refer to it."""
    return any(may_be_mutated(user) if is_view(user) else _is_barrier(user) for user in node.users)


class Flow:
    """Here a kernel is any call that is not fusible."""

    def __init__(self, graph: Graph) -> None:
        self.place = {node: place for place, node in enumerate(graph.nodes)}
        self.stretch: dict[Node, int] = {}
        """No work may move out of its stretch, which ends at a mutation or a new placement."""
        self.last_kernel_before: dict[Node, int] = {}
        """The place of the last kernel that it depends on, or is."""
        self.first_kernel_after: dict[Node, float] = {}
        """The place of the first kernel that depends on it."""

        stretch, here = 0, None
        for node, place in self.place.items():
            before, here = here, placement(node)
            stretch += here != before or _is_barrier(node)
            self.stretch[node] = stretch
            stretch += _is_barrier(node)
            if node.op == "call_function" and not is_fusible(node):
                is_item = node.target is operator.getitem
                self.last_kernel_before[node] = self.place[first_input(node)] if is_item else place
            else:
                earlier = (self.last_kernel_before[x] for x in node.all_input_nodes)
                self.last_kernel_before[node] = max(earlier, default=-1)
        for node in reversed(self.place):
            later = (
                self.first_kernel_after[x] if is_fusible(x) else self.place[x] for x in node.users
            )
            self.first_kernel_after[node] = min(later, default=math.inf)

    def has_kernel_between(self, source: Node, target: Node) -> bool:
        """Whether ``target`` depends on a kernel that depends on ``source``."""
        is_behind_kernel = {source: False}
        node = source
        while node is not target:
            node = node.next
            paths = [is_behind_kernel[x] for x in node.all_input_nodes if x in is_behind_kernel]
            if paths:
                is_behind_kernel[node] = any(paths) or not is_fusible(node)
        return is_behind_kernel.get(target, False)
