"""Keeps autograd from saving a widened copy of a frozen 8-bit weight for the backward pass.

Such copies would all lie in memory at once, at twice the size of the weights. Without one, our
kernels read the codes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ...config.snapshot import is_enabled
from ..fusion.flow import aten, base_of, is_view, value_of
from .traced import byte_weight, covered, example

_OPERANDS = {aten.mm.default: slice(0, 2), aten.addmm.default: slice(1, 3)}


def widen_again(stock: Any, joint_module: Any, *args: Any, **kwargs: Any) -> Any:
    for node in joint_module.graph.nodes if is_enabled() else ():
        if node.target in _OPERANDS:
            for step in _widening(*node.args[_OPERANDS[node.target]]):
                step.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    return stock(joint_module, *args, **kwargs)


def _widening(a: Node, b: Node) -> Iterator[Node]:
    if base_of(b).op == "placeholder":
        return
    problem = covered(example(value_of(a)), example(value_of(b)), value_of(a).device)
    weight = byte_weight(problem, b) if problem else None
    if weight and base_of(weight.node).op == "placeholder":
        for step in weight.work:
            yield from _with_views(step)


def _with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in filter(is_view, node.users):
        yield from _with_views(user)
