"""A part of a graph as a graph of its own, which Inductor can compile alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from ...core.epilogue import Resize
from ...system.files import digest
from ..symbols import size_of
from .flow import aten, is_size, is_tensor, is_view, layout_of, op_of, symbols_of, value_of


@dataclass(frozen=True)
class Excerpt:
    """Its placeholders are its ``symbols`` and then its ``inputs``. Other sizes are expressions."""

    graph: Graph
    inputs: list[Node]
    """Nodes of the whole graph."""
    symbols: Sequence[sympy.Symbol] = ()

    @classmethod
    def of(cls, node: Node) -> Excerpt:
        """One node, after any padding of its inputs, which Inductor lays out unlike the trace."""
        builder = ExcerptBuilder()

        @functools.cache
        def copy_of(source: Node) -> Node:
            is_padding = op_of(source) is aten.constant_pad_nd and len(source.users) == 1
            if source is node or is_padding:
                return builder.copy(source, copy_of)
            return builder.new_input(source, is_first=True)

        return builder.finish([copy_of(node)])

    @property
    def nodes(self) -> list[Node]:
        """Without the symbols."""
        return list(self.graph.nodes)[len(self.symbols) :]

    @property
    def computes(self) -> bool:
        return any(n.op == "call_function" and not is_view(n) for n in self.graph.nodes)

    def outline(self, resize: Resize = size_of) -> str:
        """Equal for excerpts that do the same. It starts with their reductions, for a reader."""
        if not self.computes:
            return ""
        places = {node: place for place, node in enumerate(self.nodes)}

        def line(node: Node) -> tuple[object, ...]:
            arguments = resized((node.args, node.kwargs), resize)
            layout = layout_of(node).resized(resize) if is_tensor(node) else None
            return (
                str(node.target) if node.op == "call_function" else node.op,
                str(map_arg(arguments, lambda x: f"%{places[x]}")),
                layout is not None and f"(torch.Size({list(layout.shape)}), {layout.strides})",
                layout is not None and f"torch.{layout.dtype}",
            )

        tags = ((node, getattr(node.target, "tags", ())) for node in places)
        names = dict.fromkeys(op_of(x).__name__ for x, own in tags if torch.Tag.reduction in own)
        return f"{', '.join(names) or 'pointwise'} {digest(list(map(line, places)))[:8]}"


def resized(arguments: Any, resize: Resize) -> Any:
    return map_aggregate(arguments, lambda x: resize(x) if isinstance(x, sympy.Expr) else x)


class ExcerptBuilder:
    def __init__(self) -> None:
        self._graph = Graph()
        self._inputs: list[Node] = []
        self._sizes: list[Node] = []

    def new_input(self, node: Node, *, is_first: bool = False) -> Node:
        """Unless it ``is_first``, it must be made before any call."""
        name = f"input_{len(self._inputs)}"
        self._inputs.insert(0 if is_first else len(self._inputs), node)
        return self._placeholder(name, value_of(node), is_first=is_first)

    def copy(self, node: Node, copy_of: Callable[[Node], Node]) -> Node:
        self._sizes += filter(is_size, node.all_input_nodes)
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: size_of(x.meta["val"]) if is_size(x) else copy_of(x)
        )
        return self.call(node.target, args, kwargs, like=node)

    def call(self, target: Any, args: Any, kwargs: Any = None, *, like: Node) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta = {"val": like.meta.get("val")}
        return node

    def finish(self, outputs: Iterable[Node]) -> Excerpt:
        self._graph.output(tuple(outputs))
        symbols = symbols_of([*self._graph.nodes, *self._sizes])
        for symbol in reversed(symbols):
            value = V.graph.sizevars.shape_env.create_symintnode(symbol, hint=None)
            self._placeholder(f"size_{symbol}", value, is_first=True)
        return Excerpt(self._graph, self._inputs, symbols)

    def _placeholder(self, name: str, value: object, *, is_first: bool) -> Node:
        first, node = next(iter(self._graph.nodes), None), self._graph.placeholder(name)
        if is_first and first:
            first.prepend(node)
        node.meta["val"] = value
        return node
