"""One row by an 8-bit weight as a reduction, which is how ``mode="max-autotune"`` would run it.

That writes no widened copy either. So it is our kernel's one rival, and runs where ours does not.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch._inductor import config
from torch.fx import Node

from ..pins import MARK
from .excerpt import Excerpt
from .flow import arguments_of, aten, shape_of, substitute, value_of
from .gemms import GemmNode
from .insertion import call, cast, view
from .weights import ByteWeight

_TARGETS = (aten.mm.default, aten.mm.dtype, aten.addmm.default)


def suits(gemm: GemmNode) -> bool:
    """Inductor's reductions are fast only with coordinate descent."""
    if not (config.coordinate_descent_tuning and isinstance(gemm.weight, ByteWeight)):
        return False
    is_plain = gemm.node.target in _TARGETS and gemm.call.alpha == gemm.call.beta == 1
    return is_plain and shape_of(gemm.node)[0] == 1


def within(excerpt: Excerpt) -> Excerpt:
    """Rewrites a new excerpt, whose GEMMs all suit."""
    write([node for node in excerpt.nodes if node.target in _TARGETS])
    return excerpt


def write(gemms: Iterable[Node]) -> None:
    for node in gemms:
        substitute(node, _reduced(node))
        node.graph.erase_node(node)


def _reduced(node: Node) -> Node:
    *bias, a, b = (cast(node, x, torch.float32) for x in _tensors_of(node))
    (k, n), whole = value_of(b).shape, torch.float32
    column = view(node, aten.permute.default, a, [1, 0])
    products = call(node, (k, n), whole, aten.mul.Tensor, column, b)
    total = call(node, (1, n), whole, aten.sum.dim_IntList, products, [0], True)
    total.meta |= {key: node.meta[key] for key in ("original_aten", MARK) if key in node.meta}
    for addend in bias:
        total = call(node, (1, n), whole, aten.add.Tensor, total, addend)
    return cast(node, total, value_of(node).dtype)


def _tensors_of(node: Node) -> list[Node]:
    return [x for x in arguments_of(node).values() if isinstance(x, Node)]
