"""One row by an 8-bit weight as a reduction, which is how ``mode="max-autotune"`` would run it.

That writes no widened copy either. So it is our kernel's one rival, and runs where ours does not.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch._inductor import config
from torch.fx import Node

from ...core.epilogue import ROUNDINGS
from ..pins import MARK
from .excerpt import Excerpt
from .flow import arguments_of, aten, shape_of, substitute, value_of
from .gemms import GEMMS, GemmNode
from .insertion import call, cast, view
from .weights import is_widened

_TARGETS = (aten.mm.default, aten.mm.dtype, aten.addmm.default)


def suits(gemm: GemmNode) -> bool:
    """Whether it is one row by a weight that the graph widens."""
    is_plain = gemm.problem.dtype in ROUNDINGS and gemm.call.alpha == gemm.call.beta == 1
    return is_plain and _can_reduce(gemm.node) and is_widened(gemm.b)


def among(nodes: Iterable[Node]) -> list[GemmNode]:
    """The GEMMs that suit."""
    return [gemm for gemm in map(GemmNode.of, filter(_can_reduce, nodes)) if gemm and suits(gemm)]


def stays_a_gemm(gemm: GemmNode) -> bool:
    """Whether Inductor offers it to us again, if no fused kernel takes it."""
    return gemm.node.target in GEMMS and not suits(gemm)


def within(excerpt: Excerpt) -> Excerpt:
    """Rewrites a new excerpt, whose GEMMs all suit."""
    write([node for node in excerpt.nodes if node.target in _TARGETS])
    return excerpt


def write(gemms: Iterable[Node]) -> None:
    for node in gemms:
        substitute(node, _reduced(node))
        node.graph.erase_node(node)


def _can_reduce(node: Node) -> bool:
    """For one row. A reduction is fast only with coordinate descent."""
    return config.coordinate_descent_tuning and node.target in _TARGETS and shape_of(node)[0] == 1


def _reduced(node: Node) -> Node:
    *bias, a, b = (cast(node, x, torch.float32) for x in _tensors_of(node))
    k, n = value_of(b).shape
    column = view(node, aten.permute.default, a, [1, 0])
    products = call(node, (k, n), torch.float32, aten.mul.Tensor, column, b)
    total = call(node, (1, n), torch.float32, aten.sum.dim_IntList, products, [0], True)
    total.meta |= {key: node.meta[key] for key in ("original_aten", MARK) if key in node.meta}
    for addend in bias:
        total = call(node, (1, n), torch.float32, aten.add.Tensor, total, addend)
    return cast(node, total, value_of(node).dtype)


def _tensors_of(node: Node) -> list[Node]:
    return [x for x in arguments_of(node).values() if isinstance(x, Node)]
