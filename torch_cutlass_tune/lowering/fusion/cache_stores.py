"""Lets V's GEMM pass the store of K into a key-value cache, so that it can join Q and K."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ..ownership import placement
from .flow import (
    aten,
    base_of,
    first_input,
    is_barrier,
    is_fusible,
    may_be_mutated,
    op_of,
)
from .gemms import GemmNode


def delay(graph: Graph, gemms: Iterable[GemmNode]) -> None:
    inputs, seen = {gemm.node: base_of(gemm.a) for gemm in gemms}, set[Node]()
    for node in list(graph.nodes):
        if node in inputs:
            seen.add(inputs[node])
        elif op_of(node) is aten.index_put_:
            cache = first_input(node)
            if cache.op == "placeholder" and not may_be_mutated(cache, but_by=node):
                _delay_store(node, cache, inputs, seen)


def _delay_store(
    store: Node, cache: Node, inputs: Mapping[Node, Node], seen: Collection[Node]
) -> None:
    """Moves the store and its readers down, up to the next mutation or kernel that needs it."""
    behind, node, is_useful = {store: None}, store.next, False
    while node.op == "call_function" and placement(node) == placement(store):
        reads_cache = any(x in behind or base_of(x) is cache for x in node.all_input_nodes)
        if is_barrier(node) or (reads_cache and not is_fusible(node)):
            break
        if reads_cache:
            behind[node] = None
        is_useful |= inputs.get(node) in seen
        node = node.next
    if is_useful:
        V.graph.garbage_collect_values = False  # its list of last uses is out of date
        for moved in behind:
            node.prepend(moved)
