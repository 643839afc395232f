"""Excerpts of a graph as the plain data of a record, and back."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ...core.epilogue import Resize
from ...store.record import RecordedGraph, RecordedOp
from .excerpt import Excerpt, resized
from .flow import is_fusible
from .gemms import GEMMS, INT4_GEMM
from .routing import GROUPED

_TORCH_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_TARGET = re.compile(r"(aten|prims)\.(\w+)\.(\w+)", re.ASCII)


def program_of(excerpt: Excerpt, places: Mapping[Node, int], resize: Resize) -> RecordedGraph:
    """``ValueError`` if it has an argument that a record cannot hold."""
    *nodes, output = excerpt.nodes
    values = {node: place for place, node in enumerate(nodes)}

    def plain(x: Any) -> Any:
        if isinstance(x, Node):
            return {"value": values[x]}
        if isinstance(x, list | tuple):
            return list(map(plain, x))
        if isinstance(x, _TORCH_TYPES):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, torch.device):
            return {"device": "own"}
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": str(x)}
        if x is None or isinstance(x, int | float | str):
            return x
        raise ValueError(f"an argument of type {type(x).__name__} cannot be recorded")

    results: Any = output.args[0]
    ops = [
        RecordedOp(
            "getitem" if node.target is operator.getitem else str(node.target),
            plain(resized(node.args, resize)),
            {name: plain(resized(x, resize)) for name, x in node.kwargs.items()},
        )
        for node in nodes[len(excerpt.inputs) :]
    ]
    return RecordedGraph([places[x] for x in excerpt.inputs], ops, [values[x] for x in results])


def excerpt_of(
    program: RecordedGraph,
    tensors: Sequence[Node],
    device: torch.device,
    marks: Mapping[str, object],
) -> Excerpt:
    """Under the fake mode of ``tensors``. Its GEMMs get ``marks`` in their metadata.

    Only GEMMs and ops that Inductor writes code for are taken, and no text but single words.
    """
    graph, inputs = Graph(), [tensors[place] for place in program.inputs]
    values = [graph.placeholder(f"input_{place}") for place in range(len(inputs))]
    for value, tensor in zip(values, inputs, strict=True):
        value.meta["val"] = tensor.meta["val"]

    def argument(x: Any) -> Any:
        match x:
            case None | int() | float():
                return x
            case str() if x.isidentifier():
                return x
            case list():
                return list(map(argument, x))
            case {"value": int(place)} if 0 <= place < len(values):
                return values[place]
            case {"torch": str(name)} if isinstance(vars(torch).get(name), _TORCH_TYPES):
                return getattr(torch, name)
            case {"device": "own"}:
                return device
            case {"float": "inf" | "-inf" | "nan" as name}:
                return float(name)
        raise ValueError(f"{x!r} is not an argument of an op")

    for op in program.ops:
        target = _target(op.target)
        kwargs = {argument(name): argument(x) for name, x in op.kwargs.items()}
        node = graph.call_function(target, tuple(argument(op.args)), kwargs)
        if target not in (*GEMMS, *GROUPED, INT4_GEMM) and not is_fusible(node):
            raise ValueError(f"{op.target} does not belong in a fusion's contest")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        node.meta = {"val": target(*args, **kwargs), **(marks if target in GEMMS | GROUPED else {})}
        values.append(node)
    graph.output(tuple(argument({"value": place}) for place in program.outputs))
    return Excerpt(graph, inputs)


def _target(name: str) -> Any:
    if name == "getitem":
        return operator.getitem
    found: Any = torch.ops if (parts := _TARGET.fullmatch(name)) else None
    for part in parts.groups() if parts else ():
        found = getattr(found, part, None)
    if not isinstance(found, torch._ops.OpOverload):
        raise ValueError(f"this torch has no op {name!r}: record again with it")
    return found
