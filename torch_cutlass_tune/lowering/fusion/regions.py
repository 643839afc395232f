"""Finds what each GEMM's kernel could compute, and which of that it has to write."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...core.epilogue import MAX_SIDES, MAX_STEPS, MAX_STORES, Epilogue, Input, Output, Step
from ...core.experts import Experts
from ...core.layouts import Layout
from ...core.problem import Problem
from ..symbols import product
from .aten_ops import UnknownError, dtype_of
from .flow import (
    Flow,
    is_contiguous,
    is_stored,
    is_tensor,
    is_view,
    layout_of,
    numel_of,
    shape_of,
)
from .gemms import GemmNode
from .products import Products
from .rounding import Rounding
from .routing import Return
from .translate import MAX_DEPTH, GraphFacts, Side, Translator
from .written import to_write


@dataclass(frozen=True, eq=False)
class Region:
    products: Products
    members: tuple[Node, ...]
    """The GEMMs' results and all that can be computed from them in the epilogue, in order."""
    written: tuple[Node, ...]
    """The members that go to memory. Inductor computes any other that is used from these."""
    absorbed: frozenset[Node]
    steps: tuple[str, ...]
    sides: tuple[Side, ...]
    outputs: tuple[Output, ...]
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
    def computed(self) -> set[Node]:
        """What it writes besides the GEMMs' own results."""
        return set(self.written) - {gemm.result for gemm in self.products.gemms}

    @property
    def is_whole(self) -> bool:
        """Whether its ops take only ``inputs``. Those lack a bias that ``beta=0`` ignores."""
        return all(gemm.call.beta != 0 for gemm in self.products.gemms)

    def problem(self, layouts: Sequence[Layout], followed_by: str = "") -> Problem | None:
        """Given how ``inputs`` lie in memory, unless one of them cannot be read so."""
        gemm, (batch, m, n) = self.products.gemms[0], self.products.shape
        first_group, first_side = 1 + len(self.products.weights), len(layouts) - len(self.sides)
        matrices = self.products.matrices(layouts[1:first_group])
        sides = [
            side.as_input(layout, self.products)
            for side, layout in zip(self.sides, layouts[first_side:], strict=True)
        ]
        first_index = first_side - len(self._indices)
        of_groups, indices = layouts[first_group:first_index], layouts[first_index:first_side]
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
            self.steps, (*filter(None, sides),), self.outputs, second_b, followed_by
        )
        problem = replace(gemm.call.product(a, b), m=m, n=n, epilogue=epilogue, groups=groups)
        if self.order:  # its one rounding stands in for that of the product
            problem = replace(problem, epilogue=epilogue.without_roundings())
        return replace(problem, batch=batch, experts=self._experts(a))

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

    def traced_problem(self, followed_by: str = "") -> Problem:
        problem = self.problem(list(map(layout_of, self.inputs)), followed_by)
        assert problem is not None
        return problem


def find_regions(
    nodes: Iterable[Node], flow: Flow, can_run: Callable[[Problem], bool], *, fuses: bool = True
) -> list[Region]:
    """Of the GEMMs among ``nodes``. A gated form is only taken if we ``can_run`` it.

    A GEMM that ``needs_region`` is one by itself too. Unless it ``fuses``, there are no others.
    """
    keys = {gemm: gemm.sibling_key(flow) for gemm in map(GemmNode.of, nodes) if gemm is not None}
    siblings = defaultdict(list)
    for gemm, key in keys.items():
        siblings[key].append(gemm)

    regions: list[Region] = []
    facts = GraphFacts(flow, Rounding(flow), set())
    for gemm, key in keys.items():
        others = siblings[key]
        if gemm not in others:
            continue  # it is the second of a pair
        others.remove(gemm)
        place = flow.place[gemm.node]
        ready = (x for x in others if all(flow.last_kernel_before[y] < place for y in x.right))
        forms = [Products((gemm, x)) for x in ready]
        if gemm.shape[2] % 2 == 0:
            forms.append(Products((gemm,), stacked=True))
            forms += [Products((gemm,), stacked=True, alternates=True)] * bool(gemm.experts)
        gated = (_region(products, facts, fuses) for products in forms)
        mixed = (region for region in gated if region and _mixes_products(region))
        usable = (r for r in mixed if (x := r.problem([*map(layout_of, r.inputs)])) and can_run(x))
        if region := next(usable, None) or _region(Products((gemm,)), facts, fuses):
            for partner in region.products.gemms[1:]:
                others.remove(partner)
            # Work that nothing needs in memory is better done by the last kernel that can take it.
            ousted = [other for other in regions if not region.absorbed.isdisjoint(other.written)]
            alone = [Products((x,)) for other in ousted for x in other.products.gemms]
            regions = [other for other in regions if other not in ousted]
            regions += filter(None, (_region(products, facts, False) for products in alone))
            regions.append(region)
            facts.kept.update(region.written if any(map(is_stored, region.computed)) else ())
    return regions


def _region(products: Products, facts: GraphFacts, fuses: bool) -> Region | None:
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
    if back and is_whole and (region := _writing(products, members, (back.rows,), facts)):
        region = replace(region, members=(*members, back.node), written=(back.node,))
        return replace(region, absorbed=region.absorbed | back.work, order=back.order)
    while len(members) >= len(results) + (not first.needs_region):
        written = to_write(members, results, facts.rounding)
        if set(written) <= set(results) and not first.needs_region:
            return None
        if region := _writing(products, members, written, facts):
            return region
        members.pop()
    return None


def _writing(
    products: Products, members: Sequence[Node], written: tuple[Node, ...], facts: GraphFacts
) -> Region | None:
    """Unless that is too much for a kernel."""
    translator = Translator(products, set(members), facts)
    try:
        outputs = tuple(Output(dtype_of(node), translator.places(node)) for node in written)
    except UnknownError:  # too deep
        return None
    steps, sides = tuple(translator.steps.texts), tuple(translator.sides)
    stores = sum(len(output.steps) for output in outputs)
    if not outputs or len(steps) > MAX_STEPS or len(sides) > MAX_SIDES or stores > MAX_STORES:
        return None
    if products.alternates and stores > len(outputs):  # halves are stored side by side
        return None
    before = (gemm.weight.work for gemm in products.gemms if gemm.weight)
    absorbed = frozenset(translator.absorbed).union(*before)
    return Region(products, tuple(members), written, absorbed, steps, sides, outputs)


def _grow(products: Products, facts: GraphFacts) -> list[Node]:
    """The results, and then the other members in the graph's order."""
    members = dict.fromkeys(gemm.result for gemm in products.gemms)
    flow, translator = facts.flow, Translator(products, members, facts)
    stretch = flow.stretch[products.gemms[0].node]
    size = products.numel

    def fits(node: Node) -> bool:
        if not is_tensor(node):  # a split into halves
            return bool(node.users) and None not in map(products.half_taken_by, node.users)
        if numel_of(node) not in (size, 2 * size):
            return False
        if not (is_view(node) or is_contiguous(node)):
            return False
        try:
            translator.places(node)
        except UnknownError:
            return False
        return True

    waiting = sorted({(flow.place[user], user) for result in members for user in result.users})
    seen = {node for _, node in waiting}
    while waiting and len(members) < MAX_DEPTH:
        _, node = heapq.heappop(waiting)
        if node.op != "call_function" or flow.stretch[node] != stretch:
            continue
        members[node] = None
        if not fits(node):
            del members[node]
            continue
        for user in node.users.keys() - seen:
            seen.add(user)
            heapq.heappush(waiting, (flow.place[user], user))
    return list(members)


def _mixes_products(region: Region) -> bool:
    """Whether anything is computed from both products."""
    sources: list[set[float]] = []
    for step in map(Step.parse, region.steps):
        own = {step.number} if step.op == "product" else set()
        sources.append(own.union(*(sources[arg] for arg in step.args)))
    return any(len(products) == 2 for products in sources)
