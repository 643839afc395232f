"""Writes ``aten._weight_int8pack_mm`` out as the widening of its weight and a GEMM.

Inductor turns such a GEMM into that op, whose CUDA kernel takes as long for each row as for the
first. Written out, it can be tuned, and its fallback is cuBLAS.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ...core.epilogue import ROUNDINGS
from .aten_ops import dtype_of
from .flow import aten, is_tensor, numel_of, shape_of, substitute, value_of
from .readings import is_static

_CAST = torch.ops.prims.convert_element_type.default
_PATTERN = "woq_int8"  # the name of the lowering that Inductor's pattern leaves in the graph


def products_in(graph: Graph) -> dict[Node, tuple[Node, Node, Node]]:
    """Those that can be written out, each with its input, weight and scales."""
    found = {}
    for node in graph.nodes:
        arguments: Any = ()
        if node.target is aten._weight_int8pack_mm.default:
            arguments = node.args
        elif getattr(node.target, "__name__", None) == _PATTERN:
            arguments = [node.kwargs.get(name) for name in ("x", "weight", "scales")]
        if len(arguments) == 3 and is_tensor(node) and _is_sound(*arguments):
            found[node] = (*arguments,)
    return found


def write_out(node: Node, x: Node, weight: Node, scales: Node) -> None:
    def call(target: Any, *args: Any) -> Node:
        new = node.graph.call_function(target, args)
        new.meta = {**node.meta, "val": target(*map_arg(args, lambda arg: arg.meta["val"]))}
        return new

    leading = value_of(x).shape[:-1]
    with node.graph.inserting_before(node), value_of(x).fake_mode:  # type: ignore[attr-defined]
        wide = call(
            aten.mul.Tensor,
            call(_CAST, weight, torch.float32),
            call(aten.reshape.default, scales, [-1, 1]),
        )
        b = call(aten.permute.default, call(_CAST, wide, value_of(x).dtype), [1, 0])
        a = x if len(leading) == 1 else call(aten.reshape.default, x, [-1, shape_of(weight)[1]])
        product = call(aten.mm.default, a, b)
        if len(leading) != 1:
            sizes = [
                s if type(s) is int else call(aten.sym_size.int, x, i)
                for i, s in enumerate(leading)
            ]
            product = call(aten.reshape.default, product, [*sizes, shape_of(weight)[0]])
    substitute(node, product)
    node.graph.erase_node(node)


def _is_sound(x: Any, weight: Any, scales: Any) -> bool:
    if not (is_tensor(x) and is_static(weight) and is_static(scales)) or numel_of(x) == 0:
        return False
    if dtype_of(x) not in ROUNDINGS or dtype_of(weight) != "int8" or len(shape_of(weight)) != 2:
        return False
    n, k = shape_of(weight)
    return shape_of(x)[-1:] == (k,) and shape_of(scales) in ((n,), (1,), ())
