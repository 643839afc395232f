"""Finds what one GEMM's or pair's kernel could compute, and which of that it has to write."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...core.epilogue import (
    HEAD_OPS,
    MAX_SIDES,
    MAX_STEPS,
    MAX_STORES,
    ROW_OPS,
    Epilogue,
    Heads,
    Input,
    Output,
    Step,
)
from ...core.experts import Experts
from ...core.layouts import Layout
from ...core.problem import Problem
from ..symbols import product
from .aten_ops import UnknownError, dtype_of
from .flow import shape_of
from .heads import HeadTranslator, with_heads
from .products import Products
from .routing import Return
from .statistics import RowTranslator, with_statistics
from .translate import MAX_DEPTH, GraphFacts, Side, Translator
from .written import to_write

Fits = Callable[..., bool]
"""Given chains as its arguments, says whether a kernel can run them in one launch."""


@dataclass(frozen=True, eq=False)
class Chain:
    """A GEMM or a gated pair, and the work after it."""

    products: Products
    members: tuple[Node, ...]
    """The GEMMs' results and all that can be computed from them in the epilogue, in order."""
    written: tuple[Node, ...]
    """The members that go to memory. Inductor computes any other that is used from these."""
    absorbed: frozenset[Node]
    steps: tuple[str, ...]
    sides: tuple[Side, ...]
    outputs: tuple[Output, ...]
    heads: Heads | None
    order: Node | None = None
    """If its one output is scattered: the place of each row."""

    @property
    def inputs(self) -> list[Node]:
        """In the order in which the kernel takes them."""
        products, sides = self.products, [side.node for side in self.sides]
        return [
            products.gemms[0].a,
            *products.weights,
            *products.group_tensors,
            *self._indices,
            *products.term_operands,
            *sides,
        ]

    @property
    def _indices(self) -> list[Node]:
        experts, lookups = self.products.gemms[0].experts, {side.lookup for side in self.sides}
        return [*(experts.indices if experts else ()), *filter(None, (*lookups, self.order))]

    @property
    def does_indexing(self) -> bool:
        """Whether it gathers, scatters or picks. If it loses, a kernel that does not may win."""
        experts = self.products.gemms[0].experts
        return bool(self.order or (experts and experts.work))

    @property
    def needs_heads(self) -> bool:
        """Whether it reads across heads or repeats them."""
        repeats = self.heads is not None and self.heads.copies > 1
        return repeats or self.has_any(HEAD_OPS)

    def has_any(self, ops: Collection[str]) -> bool:
        return any(Step.parse(text).op in ops for text in self.steps)

    @property
    def computed(self) -> set[Node]:
        """What it writes besides the GEMMs' own results."""
        return set(self.written) - {gemm.result for gemm in self.products.gemms}

    @property
    def mixes_products(self) -> bool:
        """Whether anything is computed from both products of a pair."""
        sources: list[set[float]] = []
        for step in map(Step.parse, self.steps):
            own = {step.number} if step.op == "product" else set()
            sources.append(own.union(*(sources[arg] for arg in step.args)))
        return any(len(products) == 2 for products in sources)

    def problem(self, layouts: Sequence[Layout], followed_by: str = "") -> Problem | None:
        """Given how ``inputs`` lie in memory, unless one of them cannot be read so."""
        gemm, (batch, m, n) = self.products.gemms[0], self.products.shape
        first_group, first_side = 1 + len(self.products.weights), len(layouts) - len(self.sides)
        matrices = self.products.matrices(layouts[1:first_group])
        sides = [
            side.as_input(layout, self.products)
            for side, layout in zip(self.sides, layouts[first_side:], strict=True)
        ]
        first_term = first_side - len(self.products.term_operands)
        first_index, total = first_term - len(self._indices), None
        if first_term < first_side and not (
            total := self.products.sum(layouts[first_term:first_side])
        ):
            return None
        of_groups, indices = layouts[first_group:first_index], layouts[first_index:first_term]
        if any(x.strides != (1,) and x.shape != (1,) for x in indices):
            return None
        groups = self.products.groups(of_groups) if of_groups else None
        if None in (*matrices, *sides) or (of_groups and not groups):
            return None
        a, b, *second = layouts[0], *filter(None, matrices)
        k, second_b = a.shape[-1], None
        for layout in second:
            strides = layout.as_operand().strides
            offset = product((n, strides[2])) if self.products.stacked else 0
            offset = 0 if self.products.alternates else offset
            second_b = Input(layout.dtype, strides, k, offset, layout.aligned)
        epilogue = Epilogue(
            self.steps, (*filter(None, sides),), self.outputs, second_b, followed_by, self.heads
        )
        problem = replace(gemm.call.product(a, b), m=m, n=n, epilogue=epilogue, groups=groups)
        if self.order:  # its one rounding stands in for that of the product
            problem = replace(problem, epilogue=epilogue.without_roundings())
        return replace(problem, batch=batch, experts=self._experts(a), sum=total)

    def _experts(self, a: Layout) -> Experts | None:
        if (weight := self.products.gemms[0].experts) is None:
            return None
        places = list(enumerate(self.sides))
        return Experts(
            *(weight.count, weight.routing, a.shape[0] if weight.sources else 0),
            scatters=self.order is not None,
            alternates=self.products.alternates,
            per_expert=tuple(place for place, side in places if side.has_one_for == "expert"),
            tables=tuple(place for place, side in places if side.lookup),
        )


def chain_of(products: Products, facts: GraphFacts, fuses: bool) -> Chain | None:
    """The longest chain that fits in a kernel, unless that is just a GEMM of wide operands."""
    results = [gemm.result for gemm in products.gemms]
    members = _grow(products, facts) if fuses else list(results)
    first = products.gemms[0]
    back = (
        Return.after(members, first.node, facts.flow, facts.rounding)
        if fuses and first.may_move_rows
        else None
    )
    is_whole = back and shape_of(back.rows) == products.shape[1:]
    if back and is_whole and (chain := _writing(products, members, (back.rows,), facts)):
        chain = replace(chain, members=(*members, back.node), written=(back.node,))
        return replace(chain, absorbed=chain.absorbed | back.work, order=back.order)
    if fuses and (headed := with_heads(products, members)):
        chain = _longest(headed, _grow(headed, facts), facts)
        if chain and chain.needs_heads:
            return chain
    if fuses and (reducing := with_statistics(products, members)):
        chain = _longest(reducing, _grow(reducing, facts), facts)
        if chain and chain.has_any(ROW_OPS):
            return chain
    return _longest(products, members, facts)


def _longest(products: Products, members: list[Node], facts: GraphFacts) -> Chain | None:
    results, translator = [x.result for x in products.gemms], _translator(products, members, facts)
    unwritable = [node for node in members if not translator.can_write(node)]
    needs_region = any(gemm.needs_region for gemm in products.gemms)
    rounded = [gemm.result for gemm in products.gemms if gemm.is_rounded_anyway]
    while len(members) >= len(results) + (not needs_region):
        sources = [*results, *filter(translator.is_statistic, members)]
        written = to_write(members, sources, rounded, facts.rounding, unwritable)
        if set(written) <= set(results) and not needs_region:
            return None
        if chain := _writing(products, members, written, facts):
            return chain
        members.pop()
    return None


def bare_chain(products: Products, facts: GraphFacts) -> Chain | None:
    """With no work but the GEMM's own."""
    results = tuple(gemm.result for gemm in products.gemms)
    return _writing(products, results, results, facts)


def _writing(
    products: Products, members: Sequence[Node], written: tuple[Node, ...], facts: GraphFacts
) -> Chain | None:
    """Unless that is too much for a kernel."""
    translator = _translator(products, set(members), facts)
    try:
        written = translator.in_launch_order(written)
        outputs = tuple(Output(dtype_of(node), translator.places(node)) for node in written)
    except UnknownError:  # too deep
        return None
    steps, sides = tuple(translator.steps.texts), tuple(translator.sides)
    stores = sum(len(output.steps) for output in outputs)
    if not outputs or len(steps) > MAX_STEPS or len(sides) > MAX_SIDES or stores > MAX_STORES:
        return None
    if products.alternates and stores > len(outputs):  # halves are stored side by side
        return None
    before = [gemm.weight.work for gemm in products.gemms if gemm.weight]
    before += [gemm.addition.work for gemm in products.gemms if gemm.addition]
    absorbed = frozenset(translator.absorbed).union(*before, *(x.scaling for x in products.gemms))
    heads = translator.heads(written)
    return Chain(products, tuple(members), written, absorbed, steps, sides, outputs, heads)


def _translator(products: Products, members: Collection[Node], facts: GraphFacts) -> Translator:
    if products.reduces_rows:
        return RowTranslator(products, members, facts)
    return (HeadTranslator if products.head_frame else Translator)(products, members, facts)


def _grow(products: Products, facts: GraphFacts) -> list[Node]:
    """The results, and then the other members in the graph's order."""
    members = dict.fromkeys(gemm.result for gemm in products.gemms)
    flow, translator = facts.flow, _translator(products, members, facts)
    stretch = flow.stretch[products.gemms[0].anchor]

    waiting = sorted({(flow.place[user], user) for result in members for user in result.users})
    seen = {node for _, node in waiting}
    while waiting and len(members) < MAX_DEPTH:
        _, node = heapq.heappop(waiting)
        if node.op != "call_function" or flow.stretch[node] != stretch:
            continue
        members[node] = None
        if not translator.takes(node):
            del members[node]
            continue
        for user in node.users.keys() - seen:
            seen.add(user)
            heapq.heappush(waiting, (flow.place[user], user))
    return list(members)
