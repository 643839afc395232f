"""The GEMMs of a graph, and the ways in which one or two of them can fill a kernel's tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.fx import Node, map_arg

from ...core.calls import OPS, SCALES, Call
from ...core.layouts import Layout
from ...core.problem import Problem
from ...kernels import operands
from ...system.files import digest
from ...system.switches import allows_tf32
from ..symbols import Size, at, product, size_of
from .aten_ops import dtype_of
from .flow import (
    Flow,
    aten,
    is_contiguous,
    is_fusible,
    is_size,
    is_tensor,
    is_view,
    layout_of,
    may_be_mutated,
    numel_of,
    offset_of,
    op_of,
    shape_of,
    viewed_by,
)

GEMMS: dict[Any, str] = {getattr(aten, op.name).default: name for name, op in OPS.items()}
GEMMS |= {aten.mm.dtype: "mm", aten.bmm.dtype: "bmm"}
_RECIPE_DEPTH = 5


@dataclass(frozen=True)
class GemmNode:
    node: Node
    result: Node
    """``node``, or the slice that takes off the rows with which Inductor has padded it."""
    a: Node
    b: Node
    bias: Node | None
    scales: tuple[Node, ...]
    call: Call
    problem: Problem
    """Of the GEMM alone, as it was traced. Its sizes may be symbolic."""

    @classmethod
    def of(cls, node: Node) -> GemmNode | None:
        if node.target not in GEMMS:
            return None
        target: Any = node.target
        schema = target._schema
        given = dict(zip((x.name for x in schema.arguments), node.args, strict=False))
        given |= node.kwargs
        op = GEMMS[target]
        names = (*OPS[op].arguments, "scale_result")
        values = (given.get(x.name) for x in schema.arguments if "Tensor" in str(x.type))
        nodes: dict[str, Any] = {k: v for k, v in zip(names, values, strict=False) if v is not None}
        if not all(is_tensor(x) and numel_of(x) != 0 for x in (node, *nodes.values())):
            return None
        alpha, beta = (given.get(name, 1) for name in ("alpha", "beta"))
        if not (isinstance(alpha, int | float) and isinstance(beta, int | float)) or alpha == 0:
            return None
        fast_accum = bool(given.get("use_fast_accum"))
        call = Call(op, dtype_of(node), alpha, beta, fast_accum, allows_tf32())
        layouts = {role: layout_of(x) for role, x in nodes.items()}
        if call.refusal(layouts):
            return None
        if operands.refusal((problem := call.problem(layouts)).resized(at())):
            return None
        scales = tuple(nodes[role] for role in SCALES if role in nodes)
        bias = nodes.get("bias") if beta else None
        return cls(node, _unpadded(node), nodes["a"], nodes["b"], bias, scales, call, problem)

    @property
    def example(self) -> Problem:
        return self.problem.resized(at())

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        """Batch, M and N."""
        batch, m, n = (1, *shape_of(self.result))[-3:]
        return batch, m, n

    def sibling_key(self, flow: Flow) -> object:
        """Equal where two GEMMs could share a kernel, even if each views, casts or pads A anew."""
        math = (dtype_of(self.b), self.call.fast_accum)
        return _recipe(self.a, flow, _RECIPE_DEPTH), self.shape, flow.stretch[self.node], math


@dataclass(frozen=True)
class Products:
    """One GEMM; a gated pair of GEMMs; or one whose weight is a gated pair's, ``stacked``."""

    gemms: tuple[GemmNode, ...]
    stacked: bool = False

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        batch, m, n = self.gemms[0].shape
        return batch, m, size_of(n // 2) if self.stacked else n

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def weights(self) -> list[Node]:
        return [gemm.b for gemm in self.gemms] * (2 if self.stacked else 1)

    def half_taken_by(self, node: Node) -> int | None:
        """Which half of a stacked result's columns it is, if it is one."""
        if not (self.stacked and is_tensor(node) and is_view(node)):
            return None
        (batch, m, n), whole = self.shape, viewed_by(node)
        if op_of(node) is aten.as_strided or not is_tensor(whole):
            return None
        halves = (numel_of(node), self.numel)
        if not (is_contiguous(whole) and all(numel_of(whole) == 2 * half for half in halves)):
            return None
        found = layout_of(node)
        wanted = Layout(self.shape, (product((2, m, n)), 2 * n, 1), dtype_of(whole), found.aligned)
        if found.as_side(found.shape, batch, m, n) != wanted.as_side(self.shape, batch, m, n):
            return None
        return {0: 0, n: 1}.get(size_of(offset_of(node) - offset_of(whole)))

    def is_glu(self, node: Node) -> bool:
        """Whether it is torch's own gate, on the halves of a stacked result."""
        if not self.stacked or node.target is not aten.glu.default:
            return False
        width = self.shape[2]
        return (shape_of(node)[-1], shape_of(node.args[0])[-1]) == (width, 2 * width)

    def halves_joined_by(self, node: Node) -> list[Node]:
        """If it sets two tensors of the output's shape side by side, as a stacked gradient is."""
        parts: Any = node.args[0] if op_of(node) is aten.cat else ()
        if len(parts) != 2 or not all(map(is_tensor, parts)) or dtype_of(node) == "int32":
            return []
        half = (*shape_of(node)[:-1], self.shape[2])
        is_even = all(shape_of(part) == half for part in parts)
        is_uncast = all(dtype_of(part) == dtype_of(node) for part in parts)
        return list(parts) if is_even and is_uncast else []


def _recipe(node: Node, flow: Flow, depth: int) -> str:
    """Equal for nodes that compute the same. Random ones do not, nor any across a mutation."""
    if is_size(node):
        return str(size_of(node.meta["val"]))
    if depth == 0 or not is_fusible(node) or node.is_impure() or may_be_mutated(node):
        return node.name
    args = map_arg((node.args, node.kwargs), lambda arg: _recipe(arg, flow, depth - 1))
    return digest([str(node.target), repr(args), flow.stretch[node]])


def _unpadded(node: Node) -> Node:
    user, *others = node.users or [node]
    if others or op_of(user) is not aten.slice or not is_tensor(user) or len(shape_of(node)) != 2:
        return node
    part, whole = layout_of(user), layout_of(node)
    is_top = offset_of(user) == 0 and part.strides == whole.strides
    return user if is_top and part.shape[1] == whole.shape[1] and numel_of(user) != 0 else node
