"""What a graph's nodes are to Inductor, and what must run before and after each."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ...core.layouts import Layout, name_of
from ...core.problem import ALIGNMENT_BYTES
from ..ownership import placement
from ..symbols import Size, product, size_at, size_of, strides_of, symbols_in

aten = torch.ops.aten

SUMS = (aten.mean.dim, aten.sum.dim_IntList)

IN_GEMM = "cutlass_tune_in_gemm"
"""In a node's metadata: the GEMMs that read it are to do its work, and not Inductor."""

# These are lowered to kernels of their own, though Inductor lists them nowhere as such.
_GEMMS = (aten.addmm, aten.baddbmm, aten._scaled_mm, aten._grouped_mm, aten._scaled_grouped_mm)

_RESHAPES = {aten.reshape, aten.view, aten._unsafe_view, aten.alias}
_RESHAPES |= {aten.squeeze, aten.unsqueeze, aten.expand}
_STORES = (aten.copy_, aten.index_put_)  # as into a key-value cache
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)


def op_of(node: Node) -> Any:
    """Whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target)


def value_of(node: Any) -> torch.Tensor:
    """The fake tensor of a node for which ``is_tensor`` holds. Comparing its sizes adds guards."""
    value: torch.Tensor = node.meta["val"]
    return value


def shape_of(node: Any) -> tuple[Size, ...]:
    return tuple(map(size_of, value_of(node).shape))


def numel_of(node: Any) -> Size:
    return product(shape_of(node))


def offset_of(node: Node) -> Size:
    return size_of(value_of(node).storage_offset())


def layout_of(node: Node) -> Layout:
    """It is aligned if the example is."""
    value, shape = value_of(node), shape_of(node)
    is_aligned = size_at(offset_of(node)) * value.itemsize % ALIGNMENT_BYTES == 0
    return Layout(shape, strides_of(shape, value.stride()), name_of(value.dtype), is_aligned)


def is_contiguous(node: Node) -> bool:
    return has_contiguous_strides(layout_of(node))


def has_contiguous_strides(layout: Layout) -> bool:
    shape, strides = layout.shape, layout.strides
    return all(size == 1 or strides[i] == product(shape[i + 1 :]) for i, size in enumerate(shape))


def is_tensor(node: Any) -> bool:
    """Whether it is an ordinary one."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg())
    )


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def symbols_of(nodes: Iterable[Node]) -> list[Any]:
    """Those in their values, or in the sizes, strides and offsets of those."""
    sizes: list[Any] = []
    for value in torch.utils._pytree.tree_leaves([node.meta.get("val") for node in nodes]):
        if isinstance(value, torch.Tensor):
            sizes += (*value.shape, *value.stride(), value.storage_offset())
        elif isinstance(value, torch.SymInt):
            sizes.append(value)
    return symbols_in(map(size_of, sizes))


def detach_sizes(graph: Graph) -> None:
    """Makes each query of a size stand alone, so that it keeps no tensor in the graph."""
    for node in graph.nodes:
        if op_of(node) in _SIZE_QUERIES and is_size(node) and is_tensor(node.args[0]):
            node.target, node.args, node.kwargs = _traced_size, (), {}


def size_node(user: Node, size: torch.SymInt) -> Node:
    """A new node for it, just before its user."""
    with user.graph.inserting_before(user):
        node = user.graph.call_function(_traced_size)
    node.meta["val"] = size
    return node


def _traced_size() -> Any:
    return V.graph.current_node.meta["val"].node.expr


_traced_size._inductor_lowering_function = True  # type: ignore[attr-defined]


def substitute(old: Node, new: Node) -> None:
    """In the graph that is being lowered, for all users of ``old``."""
    old.replace_all_uses_with(new)
    V.graph.garbage_collect_values = False  # its list of last uses is out of date
    if old in (strides := V.graph.user_visible_output_strides):
        strides[new] = strides[old]


def erase_unused(nodes: Iterable[Node], may_go: Callable[[Node], bool] | None = None) -> None:
    """Those that nothing reads, and what only they have read: by default, only fusible work."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if not (node._erased or node.users or node.is_impure()) and (may_go or is_fusible)(node):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def arguments_of(node: Node) -> dict[str, Any]:
    """Those that a call of an op gives, by their names in its schema."""
    target: Any = node.target
    names = (argument.name for argument in target._schema.arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def is_last_dim(dims: Any, reduction: Node) -> bool:
    """Whether ``dims`` names the last dimension of its input, and no other."""
    return list(dims or ()) in ([-1], [len(shape_of(first_input(reduction))) - 1])


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first_input(node))
    return op_of(node) is aten._unsafe_view or getattr(node.target, "is_view", False)


def is_reshape(node: Node) -> bool:
    """Whether it gives the same elements in the same order."""
    if op_of(node) not in _RESHAPES or not is_tensor(node) or not is_tensor(old := node.args[0]):
        return False
    return numel_of(node) == numel_of(old) and value_of(node).dtype == value_of(old).dtype


def is_fusible(node: Node) -> bool:
    """Whether Inductor writes its code, and so can merge it with its neighbours."""
    if node.target is operator.getitem:
        return is_fusible(first_input(node))
    if not isinstance(node.target, torch._ops.OpOverload) or "should_fallback" in node.meta:
        return False
    if IN_GEMM in node.meta:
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


def is_barrier(node: Node) -> bool:
    if node.op != "call_function":
        return False
    return isinstance(node.target, torch._ops.HigherOrderOperator) or node.is_impure(False)


def _is_arithmetic(node: Node) -> bool:
    """On sizes, which the host does."""
    return is_size(node) and all(map(is_size, node.all_input_nodes))


def may_be_mutated(node: Node, *, but_by: Node | None = None) -> bool:
    """If so, its op does not tell its value: readers after the mutation still refer to it."""
    users = (user for user in node.users if user is not but_by)
    return any(may_be_mutated(x) if is_view(x) else _may_write(x, node) for x in users)


def _may_write(user: Node, node: Node) -> bool:
    is_only_stored = op_of(user) in _STORES and user.args[0] is not node
    return is_barrier(user) and not is_only_stored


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
            stretch += here != before or is_barrier(node)
            self.stretch[node] = stretch
            stretch += is_barrier(node)
            if node.op == "call_function" and not (is_fusible(node) or _is_arithmetic(node)):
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

    def are_ready_before(self, nodes: Iterable[Node], kernel: Node) -> bool:
        """Whether they depend on no kernel from that one on."""
        return all(self.last_kernel_before[node] < self.place[kernel] for node in nodes)

    def is_unread_until(self, node: Node, kernel: Node) -> bool:
        """Whether no kernel up to that one depends on it."""
        return self.first_kernel_after[node] > self.place[kernel]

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
