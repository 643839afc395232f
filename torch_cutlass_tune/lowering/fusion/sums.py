"""Finds products that are only added to one another, such as a layer's and its adapter's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from ...core.epilogue import ROUNDINGS
from ...core.sums import MAX_TERMS
from ...kernels import operands
from ..symbols import size_at
from . import insertion
from .aten_ops import dtype_of
from .chains import Fits, chain_of
from .flow import (
    Flow,
    aten,
    first_input,
    is_contiguous,
    is_reshape,
    is_tensor,
    numel_of,
    op_of,
    shape_of,
)
from .gemms import Addend, Addition, GemmNode
from .products import Products
from .translate import GraphFacts

_CAST = torch.ops.prims.convert_element_type
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_MAX_DEPTH = 32
_FACTORS = (2.0**-30, 2.0**30)  # the ratio of any two is an ordinary float32


class _Tree(NamedTuple):
    """A value, as products and other tensors that are each multiplied by a number and added."""

    products: dict[GemmNode, float]
    addends: tuple[Addend, ...] = ()
    work: frozenset[Node] = frozenset()


def offer_float32(graph: Graph, gemms: Sequence[GemmNode]) -> None:
    """Lets a kernel store a sum in float32 where rounding it may cost accuracy."""
    if sum(map(_may_be_term, gemms)) < 2:
        return
    for summed in _sums(gemms, Flow(graph), lambda _: True):
        if not summed.is_rounded_anyway:
            insertion.through_float32(summed.result)


def summed_among(gemms: Iterable[GemmNode], flow: Flow) -> set[Node]:
    """Those that a kernel might add to one another."""
    return {
        x.node for summed in _sums(gemms, flow, lambda _: True) for x in (summed, *summed.terms)
    }


def with_sums(gemms: Sequence[GemmNode], facts: GraphFacts, fits: Fits) -> list[GemmNode]:
    """With one in place of those that it sums, in the order of their anchors."""

    def is_taken(summed: GemmNode) -> bool:
        if not ((chain := chain_of(Products((summed,)), facts, True)) and fits(chain)):
            return False
        # Or another kernel might add the products itself.
        facts.kept.update(x for x in chain.written if op_of(x) is _CAST)
        facts.kept.add(summed.result)
        return True

    found = {gemm.node: gemm for gemm in gemms}
    for summed in _sums(gemms, facts.flow, is_taken):
        found[summed.node] = summed
        for term in summed.terms:
            del found[term.node]
    return sorted(found.values(), key=lambda gemm: facts.flow.place[gemm.anchor])


def _sums(
    gemms: Iterable[GemmNode], flow: Flow, is_taken: Callable[[GemmNode], bool]
) -> list[GemmNode]:
    """The largest that are taken, no two of which share a product."""
    free, found = {gemm.result: gemm for gemm in gemms if _may_be_term(gemm)}, []
    for root in reversed(flow.place) if len(free) > 1 else ():
        is_sum = root in free or root.target in _SIGNS
        if is_sum and (summed := _sum_at(root, free, flow)) and is_taken(summed):
            taken = {gemm.node for gemm in (summed, *summed.terms)}
            free = {result: gemm for result, gemm in free.items() if gemm.node not in taken}
            found.append(summed)
    return found


def _may_be_term(gemm: GemmNode) -> bool:
    if config.emulate_precision_casts:  # which asks for each product to be rounded
        return False
    problem = gemm.example
    is_plain = problem.op in ("mm", "addmm") and problem.epilogue is None and not gemm.weight
    is_plain &= not gemm.scaling
    is_readable = problem.dtype in ROUNDINGS and not operands.stride_refusal(problem)
    return gemm.may_combine and is_plain and is_readable and gemm.call.beta != 0


def _sum_at(root: Node, free: Mapping[Node, GemmNode], flow: Flow) -> GemmNode | None:
    """The one whose result is ``root``, unless an earlier node has all of its products."""
    tree = _Reader(root, free, flow).tree(root)
    if tree is None or len(tree.products) < 2:
        return None
    main, *terms = chosen = _chosen(tree.products)
    reader = _Reader(root, {gemm.result: gemm for gemm in chosen}, flow)
    if not terms or not (tree := reader.tree(root)) or len(tree.products) < len(chosen):
        return None
    inner = (reader.tree(node, 1, 1) for node in root.all_input_nodes)
    if any(other and len(other.products) == len(chosen) for other in inner):
        return None
    if _takes_more_memory(chosen, flow):
        return None
    alpha = tree.products[main]
    ratios = [tree.products[term] / alpha for term in terms]
    scaled = [ratio for ratio in ratios if ratio != 1]
    last = max((gemm.node for gemm in chosen), key=flow.place.__getitem__)
    addition = Addition(
        tuple(terms), len(scaled), scaled[0] if scaled else 1.0, tree.addends, tree.work, last
    )
    call = replace(main.call, alpha=alpha)
    return replace(main, result=root, bias=None, call=call, addition=addition)


def _takes_more_memory(gemms: Sequence[GemmNode], flow: Flow) -> bool:
    """Whether operands would lie in memory together that the graph makes one after the other.

    An MLP may be cut into chunks for just that reason.
    """
    first = min((gemm.node for gemm in gemms), key=flow.place.__getitem__)
    late = {x for gemm in gemms for x in (gemm.a, gemm.b) if not flow.are_ready_before([x], first)}
    return sum(size_at(numel_of(x)) for x in late) > size_at(numel_of(first))


def _chosen(factors: Mapping[GemmNode, float]) -> list[GemmNode]:
    """The deepest product, and those that a kernel can add to it: the scaled ones first."""

    def form(gemm: GemmNode) -> object:
        return gemm.shape, operands.layout(*operands.views(gemm.example))

    main, *others = sorted(factors, key=lambda gemm: -size_at(gemm.problem.k))
    alike = [gemm for gemm in others if form(gemm) == form(main)]
    equal = [gemm for gemm in alike if factors[gemm] == factors[main]]
    unequal = [gemm for gemm in alike if gemm not in equal]
    scaled = [gemm for gemm in unequal if factors[gemm] == factors[unequal[0]]]
    return [main, *scaled, *equal][: 1 + MAX_TERMS]


class _Reader:
    def __init__(self, root: Node, gemms: Mapping[Node, GemmNode], flow: Flow) -> None:
        self._root, self._gemms, self._stretch = root, gemms, flow.stretch

    def tree(self, node: Node, factor: float = 1.0, depth: int = 0) -> _Tree | None:
        """Unless it holds no product, or something else needs it."""
        if depth > _MAX_DEPTH or not self._is_inside(node):
            return None
        gemm = self._gemms.get(node)
        if gemm and not _FACTORS[0] <= abs(factor * gemm.call.alpha) <= _FACTORS[1]:
            return None
        products = {gemm: factor * gemm.call.alpha} if gemm else {}
        addends: list[Addend] = []
        work = {node, gemm.node} if gemm else {node}
        for source, by in _summands(node, gemm):
            if inner := self.tree(source, factor * by, depth + 1):
                products |= inner.products
                addends += inner.addends
                work |= inner.work
            else:
                frame = shape_of(gemm.node if gemm else node)
                addends.append(Addend(source, frame, factor * by, is_bias=gemm is not None))
        return _Tree(products, tuple(addends), frozenset(work)) if products else None

    def _is_inside(self, node: Node) -> bool:
        root = self._root
        if node.op != "call_function" or not (is_tensor(node) and is_tensor(root)):
            return False
        is_alike = (numel_of(node), dtype_of(node)) == (numel_of(root), dtype_of(root))
        uses = [x for user in node.users for x in (*user.args, *user.kwargs.values()) if x is node]
        is_private = node is root or (len(node.users) == len(uses) == 1)
        is_near = self._stretch[node] == self._stretch[root] and "should_fallback" not in node.meta
        return is_alike and is_private and is_near and is_contiguous(node)


def _summands(node: Node, gemm: GemmNode | None) -> Iterable[tuple[Node, float]]:
    """The tensors that it adds up, besides any product of its own, each with its factor."""
    args: Any = node.args
    if gemm:
        return [(gemm.bias, gemm.call.beta)] if gemm.bias else []
    if is_reshape(node):
        return [(first_input(node), 1)]
    if node.target is aten.mul.Tensor and isinstance(args[1], int | float):
        return [(args[0], args[1])]
    alpha = node.kwargs.get("alpha", 1)
    if node.target in _SIGNS and all(map(is_tensor, args)) and isinstance(alpha, int | float):
        return [(args[0], 1), (args[1], _SIGNS[node.target] * alpha)]
    return []
