"""Divides a graph's GEMMs, and the work after them, into regions that one launch could run."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import networkx
from torch.fx import Node

from ...core.layouts import Layout
from ...core.problem import Problem
from . import joins, sums
from .chains import Chain, Fits, chain_of
from .flow import Flow, is_stored, layout_of
from .gemms import GemmNode
from .products import Products
from .rounding import Rounding
from .translate import GraphFacts


@dataclass(frozen=True, eq=False)
class Region:
    chains: tuple[Chain, ...]
    """One, or several that are joined."""

    @property
    def gemms(self) -> list[GemmNode]:
        """The first gives A. Each is followed by the terms that are added to it."""
        return [each for gemm in self._products for each in (gemm, *gemm.terms)]

    @property
    def results(self) -> list[Node]:
        return [gemm.result for gemm in self._products]

    @property
    def members(self) -> list[Node]:
        return [node for chain in self.chains for node in chain.members]

    @property
    def written(self) -> list[Node]:
        return [node for chain in self.chains for node in chain.written]

    @property
    def absorbed(self) -> set[Node]:
        return {node for chain in self.chains for node in chain.absorbed}

    @functools.cached_property
    def shared(self) -> dict[Node, Node]:
        """For each product's A, the first one's, which has the same values and is read instead."""
        first = self._products[0].left
        return {x: y for gemm in self._products for x, y in zip(gemm.left, first, strict=True)}

    @property
    def inputs(self) -> list[Node]:
        """In the order in which the kernel takes them."""
        first, *others = (chain.inputs for chain in self.chains)
        return first + [self.shared.get(node, node) for node in itertools.chain(*others)]

    @property
    def whole_sides(self) -> list[int]:
        """The places of the inputs of which a tile reads only what lies under its last output."""
        chain, *others = self.chains
        sides = enumerate(chain.sides, len(chain.inputs) - len(chain.sides))
        reads_elsewhere = others or chain.order or chain.heads
        return [] if reads_elsewhere else [i for i, side in sides if not side.is_broadcast]

    @property
    def is_combined(self) -> bool:
        return len(self.chains) > 1 or any(gemm.terms for gemm in self._products)

    @property
    def has_second_try(self) -> bool:
        """Whether a kernel that does less may win, if this loses."""
        chain = self.chains[0]
        has_more = chain.does_indexing or chain.heads or chain.products.reduces_rows
        return bool(self.is_combined or has_more or self.gemms[0].scaling)

    @property
    def is_whole(self) -> bool:
        """Whether its ops take only ``inputs``. Those lack a bias that ``beta=0`` ignores."""
        return all(gemm.call.beta != 0 for gemm in self.gemms)

    def problem(self, layouts: Sequence[Layout], followed_by: str = "") -> Problem | None:
        """Given how ``inputs`` lie in memory, unless one of them cannot be read so."""
        given = iter(layouts)
        first, *others = (
            chain.problem([next(given) for _ in chain.inputs], "" if place else followed_by)
            for place, chain in enumerate(self.chains)
        )
        if first is None or None in others:
            return None
        return replace(first, joined=(*filter(None, others),))

    def traced_problem(self, followed_by: str = "") -> Problem:
        problem = self.problem(list(map(layout_of, self.inputs)), followed_by)
        assert problem is not None
        return problem

    @property
    def _products(self) -> list[GemmNode]:
        return [gemm for chain in self.chains for gemm in chain.products.gemms]


def find_regions(
    nodes: Iterable[Node], flow: Flow, can_run: Callable[[Problem], bool], *, fuses: bool = True
) -> list[Region]:
    """Of the GEMMs among ``nodes``. One of several GEMMs is only taken if we ``can_run`` it.

    A GEMM that ``needs_region`` is one by itself too. Unless it ``fuses``, there are no others.
    """

    def fits(*chains: Chain) -> bool:
        region = Region(chains)
        problem = region.problem([*map(layout_of, region.inputs)])
        return problem is not None and can_run(problem)

    gemms, rounding = [*filter(None, map(GemmNode.of, nodes))], Rounding(flow)
    if fuses:
        facts = GraphFacts(flow, rounding, set())
        summed = sums.with_sums(gemms, facts, fits)
        joined = joins.joined(_chains(summed, facts, fits, fuses), summed, facts, fits)
        if not _wait_for_each_other(regions := list(map(Region, joined)), flow):
            return regions
    facts = GraphFacts(flow, rounding, set())
    return [Region((chain,)) for chain in _chains(gemms, facts, fits, fuses)]


def _chains(gemms: Sequence[GemmNode], facts: GraphFacts, fits: Fits, fuses: bool) -> list[Chain]:
    keys = {gemm: gemm.sibling_key(facts.flow) for gemm in gemms}
    siblings = defaultdict(list)
    for gemm, key in keys.items():
        siblings[key].append(gemm)

    chains: list[Chain] = []
    for gemm, key in keys.items():
        others = siblings[key]
        if gemm not in others:
            continue  # it is the second of a pair
        others.remove(gemm)
        gated = (chain_of(x, facts, fuses) for x in _gated_forms(gemm, others, facts.flow))
        usable = (chain for chain in gated if chain and chain.mixes_products and fits(chain))
        if chain := next(usable, None) or chain_of(Products((gemm,)), facts, fuses):
            for partner in chain.products.gemms[1:]:
                others.remove(partner)
            # Work that nothing needs in memory is better done by the last kernel that can take it.
            ousted = [other for other in chains if not chain.absorbed.isdisjoint(other.written)]
            alone = [Products((x,)) for other in ousted for x in other.products.gemms]
            chains = [other for other in chains if other not in ousted]
            chains += filter(None, (chain_of(products, facts, False) for products in alone))
            chains.append(chain)
            facts.kept.update(chain.written if any(map(is_stored, chain.computed)) else ())
    return chains


def _gated_forms(gemm: GemmNode, others: Iterable[GemmNode], flow: Flow) -> Iterator[Products]:
    for other in others:
        # An adapter's operand is computed just before its product, so the first must wait for it.
        may_wait = other.terms and flow.is_unread_until(gemm.result, other.anchor)
        if may_wait or flow.are_ready_before(other.right, gemm.anchor):
            yield Products((gemm, other))
    if gemm.shape[2] % 2 == 0 and not gemm.terms:
        yield Products((gemm,), stacked=True)
        if gemm.experts:
            yield Products((gemm,), stacked=True, alternates=True)


def _wait_for_each_other(regions: Sequence[Region], flow: Flow) -> bool:
    """Whether the regions' launches would depend on one another in a cycle.

    That can happen because a combined region may run later than its first GEMM.
    """
    if not any(region.is_combined for region in regions):
        return False
    writers = {node: region for region in regions for node in region.written}
    waits = networkx.DiGraph((x, region) for region in regions for x in region.inputs)
    for node in flow.place:
        sources = [writers[node]] if node in writers else node.all_input_nodes
        waits.add_edges_from((source, node) for source in sources)
    return not networkx.is_directed_acyclic_graph(waits)
