"""Cuts out of the graph the work that a region's alternatives all have to do.

That is more than the region. Inductor would put its pointwise work into one kernel with whatever
fusible work follows, such as a norm, and there it may cost nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from ...system.files import digest
from .aten_ops import constant_of
from .flow import Flow, aten, is_fusible, is_static, is_stored, is_view, op_of, value_of
from .regions import Region

_MAX_FOLLOWERS = 96

# With the pointwise ops, reductions and views, these are safe to run on made-up data. An op that
# indexes is not: a bad index ruins the CUDA context.
_SAFE_TAGS = (torch.Tag.pointwise, torch.Tag.reduction)
_SAFE_NAMES = (
    "cat",
    "constant_pad_nd",
    "slice_scatter",
    "select_scatter",
    "prepare_softmax_online",
)


@dataclass(frozen=True)
class Excerpt:
    graph: Graph
    inputs: list[Node]
    """The nodes of the whole graph that its placeholders stand for."""

    @classmethod
    def of(cls, node: Node) -> Excerpt:
        """One node alone."""
        graph, copies = Graph(), {}
        for place, source in enumerate(node.all_input_nodes):
            copies[source] = graph.placeholder(f"input_{place}")
            copies[source].meta["val"] = value_of(source)
        copy = graph.node_copy(node, copies.__getitem__)
        copy.meta = {"val": value_of(node)}
        graph.output((copy,))
        return cls(graph, list(copies))

    @property
    def computes(self) -> bool:
        return any(n.op == "call_function" and not is_view(n) for n in self.graph.nodes)


class Surroundings:
    def __init__(self, region: Region, flow: Flow) -> None:
        self._region, self._flow = region, flow
        self._followers = self._find_followers()
        self._inside = {*region.members, *region.absorbed, *self._followers}
        self._inside |= {gemm.node for gemm in region.products.gemms}
        self._inside |= {
            x for node in self._inside for x in node.all_input_nodes if constant_of(x) is not None
        }

    def whole(self, marks: Mapping[str, object]) -> Excerpt:
        """From the GEMMs on, which get ``marks`` in their metadata."""
        return self._excerpt(self._inside, marks)

    @functools.cached_property
    def sequel(self) -> Excerpt:
        """What is left to do after the fused kernel."""
        return self._excerpt(self._inside - set(self._region.written), {})

    @property
    def description(self) -> str:
        """Of the sequel. Contests that agree in this and in their problem have the same outcome."""
        if not self.sequel.computes:
            return ""
        nodes = list(self.sequel.graph.nodes)
        places = {node: place for place, node in enumerate(nodes)}
        lines = [
            (
                str(node.target) if node.op == "call_function" else node.op,
                str(torch.fx.map_arg((node.args, node.kwargs), lambda x: f"%{places[x]}")),
                is_static(node) and str((value_of(node).shape, value_of(node).stride())),
                is_static(node) and str(value_of(node).dtype),
            )
            for node in nodes
        ]
        tags = ((node, getattr(node.target, "tags", ())) for node in nodes)
        names = [op_of(node).__name__ for node, own in tags if torch.Tag.reduction in own]
        return f"{', '.join(dict.fromkeys(names)) or 'pointwise'} {digest(lines)[:8]}"

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._flow.place.__getitem__)

    def _find_followers(self) -> list[Node]:
        flow, gemms = self._flow, self._region.products.gemms
        device, last = value_of(gemms[0].node).device, flow.place[gemms[-1].node]
        reached = set(self._region.members)
        followers: list[Node] = []
        waiting = {user for node in reached for user in node.users} - reached
        while waiting and len(followers) < _MAX_FOLLOWERS:
            waiting.remove(node := min(waiting, key=flow.place.__getitem__))
            others = [x for x in node.all_input_nodes if x not in reached]
            values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
            if (
                _is_safe(node)
                and flow.stretch[node] == flow.stretch[gemms[0].node]
                and flow.last_kernel_before[node] <= last
                and all(isinstance(value, torch.Tensor) for value in values)
                and all(is_static(x) and value_of(x).device == device for x in others)
                and all(value_of(x).numel() and not value_of(x).is_complex() for x in others)
            ):
                followers.append(node)
                reached.add(node)
                waiting |= node.users.keys() - reached
        return followers

    @functools.cached_property
    def _ends(self) -> dict[Node, bool]:
        """What the rest of the graph takes, and whether a copy stands in for its reader."""
        region = self._region
        written = set(region.written)
        taken: set[Node] = set()  # by fusible work that is left out
        ends: dict[Node, bool] = {}
        for node in reversed(self._in_order([*region.members, *self._followers])):
            outside = [user for user in node.users if user not in self._inside]
            is_read = bool(outside) or any(user in taken for user in node.users)
            if node in written or (is_static(node) and not is_view(node) and is_stored(node)):
                ends |= {node: not is_stored(node)} if is_read else {}
            elif node in region.members or is_view(node) or not is_static(node):
                taken |= {node} if is_read else set()
            elif is_read:
                ends[node] = False
        results = {gemm.result for gemm in region.products.gemms}
        has_reader = any(not is_view(node) for node in self._followers)
        return {
            n: copy and not has_reader and n not in results for n, copy in reversed(ends.items())
        }

    def _excerpt(self, inside: set[Node], marks: Mapping[str, object]) -> Excerpt:
        gemms = self._region.products.gemms
        graph = Graph()
        inputs: list[Node] = []
        copies: dict[Node, Node] = {}

        def copy_of(node: Node) -> Node:
            node = gemms[0].a if node is gemms[-1].a else node
            if node not in copies:
                with graph.inserting_before(next(iter(graph.nodes), None)):
                    copies[node] = graph.placeholder(f"input_{len(inputs)}")
                copies[node].meta["val"] = value_of(node)
                inputs.insert(0, node)
            return copies[node]

        for node in self._in_order(_ancestors(self._ends, inside)):
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta = {"val": node.meta.get("val")}
            copies[node].meta |= marks if any(node is gemm.node for gemm in gemms) else {}
        outputs = []
        for node, is_copied in self._ends.items():
            outputs.append(copy_of(node))
            if is_copied:
                outputs[-1] = graph.call_function(aten.clone.default, (outputs[-1],))
                outputs[-1].meta["val"] = value_of(node)
        graph.output(tuple(outputs))
        return Excerpt(graph, inputs)


def _is_safe(node: Node) -> bool:
    target: Any = node.target
    if not is_fusible(node):
        return False
    if target is operator.getitem or is_view(node):
        return op_of(node) is not aten.as_strided  # which reaches beyond its argument
    is_known = any(tag in target.tags for tag in _SAFE_TAGS) or op_of(node).__name__ in _SAFE_NAMES
    return is_known and not target._schema.is_mutable


def _ancestors(ends: Iterable[Node], inside: set[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(ends)
    while waiting:
        if (node := waiting.pop()) in inside and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found
