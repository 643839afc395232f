"""The GEMMs of a graph, and the ways in which one or two of them can fill a kernel's tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node, map_arg

from ...core.calls import OPS, SCALES, Call
from ...core.decision import Decision
from ...core.epilogue import ROUNDINGS
from ...core.layouts import Layout
from ...core.problem import Problem
from ...core.weights import BLOCK, Groups
from ...kernels import operands
from ...system.files import digest
from ...system.switches import allows_tf32
from ..symbols import Size, at, product, size_of
from .aten_ops import dtype_of
from .flow import (
    Flow,
    arguments_of,
    aten,
    first_input,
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
from .weights import BlockWeight, ByteWeight, Int4Weight, Weight

GEMMS: dict[Any, str] = {getattr(aten, op.name).default: name for name, op in OPS.items()}
GEMMS |= {aten.mm.dtype: "mm", aten.bmm.dtype: "bmm"}
INT4_GEMM = aten._weight_int4pack_mm.default
_TORCHAO_GEMM = "ao.blockwise_fp8_gemm.default"  # by name, since torchao registers it late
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
    """Of the GEMM alone with a wide weight, as it was traced. Its sizes may be symbolic."""
    weight: Weight | None = None
    """If ``b`` is quantised, or is widened from a tensor that is."""
    declined: Decision | None = None
    """Says why its quantised weight has to be widened in memory, if it has."""

    @classmethod
    def of(cls, node: Node) -> GemmNode | None:
        if node.target is INT4_GEMM:
            return cls._of_int4(node)
        if str(node.target) == _TORCHAO_GEMM:
            return cls._of_torchao(node)
        if node.target not in GEMMS:
            return None
        target: Any = node.target
        schema, given, op = target._schema, arguments_of(node), GEMMS[target]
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
        a, b = nodes["a"], nodes["b"]
        narrow = ByteWeight.of(b) if problem.dtype in ROUNDINGS else None
        declined = _declined(call.product(layouts["a"], layouts["b"]), narrow) if narrow else None
        weight: Weight | None = None if declined else narrow
        if problem.groups:
            weight, scales = BlockWeight(b, scales[1], a, scales[0]), ()
        return cls(node, _unpadded(node), a, b, bias, scales, call, problem, weight, declined)

    @classmethod
    def _of_int4(cls, node: Node) -> GemmNode | None:
        if not is_tensor(node) or numel_of(node) == 0 or not (weight := Int4Weight.of(node)):
            return None
        a, call = first_input(node), Call("mm", dtype_of(node))
        wide = replace(weight.matrix(layout_of(weight.node)), dtype=dtype_of(a))
        problem = call.problem({"a": layout_of(a), "b": wide})
        return cls(node, node, a, weight.node, None, (), call, problem, weight)

    @classmethod
    def _of_torchao(cls, node: Node) -> GemmNode | None:
        given = arguments_of(node)
        tensors = a, of_a, b, of_b = [given[name] for name in ("a", "a_s", "b", "b_s")]
        if given.get("block_size", BLOCK) != BLOCK or numel_of(node) == 0:
            return None
        if not all(len(shape_of(x)) == 2 and is_contiguous(x) for x in tensors):
            return None
        weight, call = BlockWeight(b, of_b, a, of_a, True), Call("scaled_mm", dtype_of(node))
        layouts = {"a": layout_of(a), "scale_a": layout_of(of_a)}
        layouts |= {"b": weight.matrix(layout_of(b)), "scale_b": weight.matrix(layout_of(of_b))}
        if call.refusal(layouts):
            return None
        groups = (problem := call.problem(layouts)).groups
        is_known = groups and (groups.height, groups.width) == (1, BLOCK)
        return cls(node, node, a, b, None, (), call, problem, weight) if is_known else None

    @property
    def is_lowered_as_gemm(self) -> bool:
        """Whether Inductor offers it to us again, if no fused kernel takes it."""
        return self.node.target in GEMMS

    @property
    def needs_region(self) -> bool:
        """Whether our kernels can take it as it is only as a region, even with no work after it."""
        return isinstance(self.weight, ByteWeight) or not self.is_lowered_as_gemm

    @property
    def has_rival(self) -> bool:
        """Timing torchao's op would first have it compile its 48 configurations, for each size."""
        return str(self.node.target) != _TORCHAO_GEMM

    @property
    def left(self) -> list[Node]:
        """A, and any scales for its blocks. The GEMMs of a pair share these."""
        return [self.a, self.weight.of_a] if isinstance(self.weight, BlockWeight) else [self.a]

    @property
    def right(self) -> list[Node]:
        """B, and any scales and shifts for its groups."""
        return [self.b, *(self.weight.tensors if self.weight else ())]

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
        math: object = (dtype_of(self.b), self.call.fast_accum)
        if weight := self.weight:
            layouts = [*map(layout_of, (*self.left[1:], *weight.tensors))]
            groups = weight.groups(layouts) if layouts else None
            math = (math, dtype_of(weight.node), groups, self.has_rival)
        recipes = tuple(_recipe(x, flow, _RECIPE_DEPTH) for x in self.left)
        return recipes, self.shape, flow.stretch[self.node], math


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
        return [gemm.weight.node if gemm.weight else gemm.b for gemm in self._each]

    @property
    def group_tensors(self) -> list[Node]:
        """Any scales of A, each weight's scales, and then each weight's shifts."""
        own = (gemm.weight.tensors for gemm in self._each if gemm.weight)
        return [*self.gemms[0].left[1:], *(x for kind in zip(*own, strict=True) for x in kind)]

    def matrices(self, layouts: Sequence[Layout]) -> list[Layout | None]:
        """Each product's B, given how ``weights`` lie."""
        pairs = zip(self._each, layouts, strict=True)
        return [gemm.weight.matrix(x) if gemm.weight else x for gemm, x in pairs]

    def groups(self, layouts: Sequence[Layout]) -> Groups | None:
        """Given how ``group_tensors`` lie, unless they cannot be read so."""
        weights = [gemm.weight for gemm in self._each if gemm.weight]
        shared = len(self.gemms[0].left) - 1
        first, *others = (
            weight.groups([*layouts[:shared], *layouts[shared + place :: len(weights)]])
            for place, weight in enumerate(weights)
        )
        if not others:
            return first
        if not (first and (second := others[0]) and first.size == second.size):
            return None
        skipped, rest = divmod(self.shape[2] * self.stacked, first.width)
        if rest != 0:
            return None
        scales, shifts = (
            tuple(replace(x, offset=x.offset + skipped * x.strides[2]) for x in kind)
            for kind in (second.scales, second.shifts)
        )
        return replace(first, scales=first.scales + scales, shifts=first.shifts + shifts)

    @property
    def _each(self) -> tuple[GemmNode, ...]:
        """For each product."""
        return self.gemms * (2 if self.stacked else 1)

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


def _declined(wide: Problem, weight: ByteWeight) -> Decision | None:
    b = weight.matrix(layout_of(weight.node))
    assert b is not None
    groups = weight.groups([*map(layout_of, weight.tensors)]) if weight.tensors else None
    narrow = replace(wide, b=b.as_operand(), b_dtype=b.dtype, groups=groups)
    narrow = replace(narrow, epilogue=wide.full_epilogue).resized(at())
    reason = operands.refusal(narrow) or operands.stride_refusal(narrow)
    return Decision.skipped(narrow, f"{reason}, so the weight is widened first") if reason else None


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
