"""The GEMMs of a graph: what each multiplies, and which could share a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node, map_arg

from ...core.calls import OPS, SCALES, Call
from ...core.decision import Decision
from ...core.epilogue import ROUNDINGS
from ...core.experts import Experts
from ...core.problem import Problem
from ...core.weights import BLOCK
from ...kernels import operands
from ...system.files import digest
from ...system.switches import allows_tf32
from ..pins import MARK
from ..symbols import Size, at, size_of
from .aten_ops import dtype_of
from .flow import (
    IN_GEMM,
    Flow,
    arguments_of,
    aten,
    first_input,
    is_contiguous,
    is_fusible,
    is_size,
    is_tensor,
    layout_of,
    may_be_mutated,
    numel_of,
    offset_of,
    op_of,
    shape_of,
)
from .insertion import CAST
from .routing import GROUPED, ExpertWeight, tensors_of
from .weights import BlockWeight, ByteWeight, Int4Weight, Weight

GEMMS: dict[Any, str] = {getattr(aten, op.name).default: name for name, op in OPS.items()}
GEMMS |= {aten.mm.dtype: "mm", aten.bmm.dtype: "bmm"}
INT4_GEMM = aten._weight_int4pack_mm.default
_TARGETS = {*GEMMS, *GROUPED, INT4_GEMM}
_TORCHAO_GEMM = "ao.blockwise_fp8_gemm.default"  # by name, since torchao registers it late
_RECIPE_DEPTH = 5


def is_gemm(node: Node) -> bool:
    is_known = node.target in _TARGETS or str(node.target) == _TORCHAO_GEMM
    return is_known and is_tensor(node)


class Addend(NamedTuple):
    node: Node
    frame: tuple[Size, ...]
    """The shape to which it is broadcast."""
    factor: float
    is_bias: bool


@dataclass(frozen=True)
class Addition:
    """What is added to a GEMM's product: other products, as in ``Sum``, and other tensors."""

    terms: tuple[GemmNode, ...]
    scaled: int
    scale: float
    addends: tuple[Addend, ...]
    work: frozenset[Node]
    """From the GEMMs to their sum."""
    last: Node
    """Of the GEMMs, in the graph's order."""


@dataclass(frozen=True)
class GemmNode:
    node: Node
    result: Node
    """``node``, the slice that takes off the rows with which Inductor has padded it, or a sum."""
    a: Node
    b: Node
    bias: Node | None
    scales: tuple[Node, ...]
    call: Call
    problem: Problem
    """Of the GEMM alone with a wide weight, as it was traced. Its sizes may be symbolic."""
    weight: Weight | None = None
    """If ``b`` is quantised, is widened from a tensor that is, or belongs to experts."""
    declined: Decision | None = None
    """Says why its quantised weight has to be widened in memory, if it has."""
    addition: Addition | None = None
    scaling: tuple[Node, ...] = ()
    """The work from ``a`` to the node's own operand: a norm's factor, which is in ``scales``."""

    @classmethod
    def of(cls, node: Node) -> GemmNode | None:
        gemm = cls._as_traced(node)
        if not gemm or MARK in node.meta:  # it has lost once, and leaves the factor to Inductor
            return gemm
        if gemm.a.target is CAST and IN_GEMM in (scaled := first_input(gemm.a)).meta:
            a, factor = scaled.all_input_nodes
            return replace(gemm, a=a, scales=(factor,), scaling=(scaled, gemm.a))
        return gemm

    @classmethod
    def _as_traced(cls, node: Node) -> GemmNode | None:
        if node.target is INT4_GEMM:
            return cls._of_int4(node)
        if str(node.target) == _TORCHAO_GEMM:
            return cls._of_torchao(node)
        if node.target in GROUPED:
            return cls._of_grouped(node)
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
        declined = (
            declined_weight(call.product(layouts["a"], layouts["b"]), narrow) if narrow else None
        )
        weight: Weight | None = None if declined else narrow
        if problem.groups:
            weight, scales = BlockWeight(b, scales[1], a, scales[0]), ()
        may_pick = node.target is aten.bmm.default and MARK not in node.meta
        if may_pick and (picked := ExpertWeight.of_pick(b)):
            weight, problem = picked, replace(problem, experts=Experts(picked.count, "picked"))
        return cls(node, _unpadded(node), a, b, bias, scales, call, problem, weight, declined)

    @classmethod
    def _of_grouped(cls, node: Node) -> GemmNode | None:
        if isinstance(nodes := tensors_of(node), str):
            return None
        if any(numel_of(x) == 0 for x in (node, *nodes.values())):
            return None
        a, b, fast_accum = nodes["a"], nodes["b"], bool(arguments_of(node).get("use_fast_accum"))
        weight = ExpertWeight(b, "rows" if len(shape_of(b)) == 3 else "depth", nodes["offs"])
        call = Call(GROUPED[node.target], dtype_of(node), fast_accum=fast_accum)
        problem = call.product(layout_of(a), layout_of(b))
        batch, experts = (1, *shape_of(node))[-3], Experts(weight.count, weight.routing)
        if weight.routing == "rows" and MARK not in node.meta:
            a, weight = weight.gathering(a)
        scales = tuple(nodes[role] for role in SCALES if role in nodes)
        problem = replace(problem, batch=batch, experts=experts)
        return cls(node, node, a, b, None, scales, call, problem, weight)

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
        if not all(map(is_contiguous, tensors)) or {len(shape_of(x)) for x in (a, b, of_b)} != {2}:
            return None
        weight, call = BlockWeight(b, of_b, a, of_a, True), Call("scaled_mm", dtype_of(node))
        layouts = weight.layouts(layout_of(of_a), layout_of(of_b))
        if layouts is None or call.refusal(layouts):
            return None
        groups = (problem := call.problem(layouts)).groups
        is_known = groups and (groups.height, groups.width) == (1, BLOCK)
        return cls(node, node, a, b, None, (), call, problem, weight) if is_known else None

    @property
    def experts(self) -> ExpertWeight | None:
        return self.weight if isinstance(self.weight, ExpertWeight) else None

    @property
    def terms(self) -> tuple[GemmNode, ...]:
        return self.addition.terms if self.addition else ()

    @property
    def anchor(self) -> Node:
        """The GEMM in whose place a fused kernel runs."""
        return self.addition.last if self.addition else self.node

    @property
    def biases(self) -> list[Node]:
        addends = self.addition.addends if self.addition else ()
        return [*filter(None, [self.bias]), *(x.node for x in addends if x.is_bias)]

    @property
    def is_rounded_anyway(self) -> bool:
        """Whether storing its result costs no more accuracy than the unfused form's stores do.

        Those round each product. A sum of n alike has sqrt(n) times their error, and in float16
        it may overflow where none of them does.
        """
        if self.addition is None:
            return True
        is_short = len(self.terms) == 1 and all(x.is_bias for x in self.addition.addends)
        return is_short and self.problem.dtype == "bfloat16"

    @property
    def may_combine(self) -> bool:
        """Whether it may be summed, joined or read by heads. Not once such a kernel has lost."""
        return not self.experts and self.has_rival and MARK not in self.node.meta

    @property
    def may_move_rows(self) -> bool:
        """Whether its kernel may gather and scatter. Not once a kernel that does has lost."""
        return self.problem.routing == "rows" and MARK not in self.node.meta

    @property
    def needs_region(self) -> bool:
        """Whether our kernels can take it as it is only as a region, even with no work after it."""
        has_own_form = self.addition or isinstance(self.weight, ByteWeight | ExpertWeight)
        return bool(has_own_form or self.scaling) or self.node.target not in GEMMS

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
        """B, any scales and shifts for its groups, and any terms' operands."""
        of_terms = (x for term in self.terms for x in (term.a, term.b))
        return [self.b, *(self.weight.tensors if self.weight else ()), *of_terms]

    @property
    def example(self) -> Problem:
        return self.problem.resized(at())

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        """Batch, M and N."""
        if self.terms:  # a sum may have any shape
            return self.terms[0].shape
        batch, m, n = (1, *shape_of(self.result))[-3:]
        return batch, m, n

    def input_key(self, flow: Flow) -> object:
        """Equal where GEMMs multiply the same A, even if each views, casts or pads it anew."""
        recipes = tuple(_recipe(x, flow, _RECIPE_DEPTH) for x in self.left)
        return recipes, self.shape[:2], flow.stretch[self.node]

    def sibling_key(self, flow: Flow) -> object:
        """Equal where two GEMMs could share a tile."""
        math: object = (dtype_of(self.b), self.call.fast_accum)
        if weight := self.weight:
            layouts = [*map(layout_of, (*self.left[1:], *weight.tensors))]
            groups = weight.groups(layouts) if layouts else None
            math = (math, dtype_of(weight.node), groups, self.has_rival)
        if experts := self.experts:
            math = (math, experts.routing, experts.count, *experts.indices)
        return self.input_key(flow), self.shape, math


def declined_weight(wide: Problem, weight: ByteWeight) -> Decision | None:
    """Why no kernel can read it as it is, if none can."""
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
