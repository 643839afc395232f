"""Finds products of one input that can share a launch, such as Q, K and V."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...core.problem import MAX_PARTS
from ..symbols import size_at
from .chains import Chain, Fits, bare_chain
from .flow import Flow
from .gemms import GemmNode
from .products import Products
from .translate import GraphFacts

# A launch keeps all its results in memory at once, where the graph might reduce each in turn. So
# a result may be twice as wide as A, and one that is made before its time only a quarter as wide.
_WIDEST, _WIDEST_EARLY = 2, 0.25
_OPEN_GROUPS = 3  # of one input, which a later product may join


def joined(
    chains: Sequence[Chain], gemms: Iterable[GemmNode], facts: GraphFacts, fits: Fits
) -> list[tuple[Chain, ...]]:
    """The chains in groups. One of ``gemms`` that has no chain gets one if it can join another."""
    flow, taken = facts.flow, {gemm for chain in chains for gemm in chain.products.gemms}
    alone = (x for x in gemms if x not in taken and x.may_combine and not x.terms)
    bare = [*filter(None, (bare_chain(Products((gemm,)), facts) for gemm in alone))]

    groups: list[list[Chain]] = []
    by_input = defaultdict[object, list[list[Chain]]](list)
    for chain in sorted([*chains, *bare], key=lambda x: flow.place[x.products.gemms[0].anchor]):
        gemm = chain.products.gemms[0]
        own = by_input[(gemm.input_key(flow), len(gemm.terms)) if gemm.may_combine else chain]
        recent = (x for x in reversed(own[-_OPEN_GROUPS:]) if len(x) < MAX_PARTS)
        group = next((x for x in recent if _may_follow(x, chain, flow) and fits(*x, chain)), [])
        if not group:
            own.append(group)
            groups.append(group)
        group.append(chain)
    return [tuple(group) for group in groups if group[1:] or group[0] not in bare]


def _may_follow(group: Sequence[Chain], chain: Chain, flow: Flow) -> bool:
    """Whether one launch can run them all, and keep no large result longer than the graph does."""
    first, gemms = group[0].products.gemms[0], chain.products.gemms
    if not flow.are_ready_before((side.node for side in chain.sides), first.anchor):
        return False
    if max(_width(first), _width(gemms[0])) > _WIDEST:
        return False
    results = [gemm.result for earlier in group for gemm in earlier.products.gemms]
    if all(flow.is_unread_until(result, gemm.anchor) for result in results for gemm in gemms):
        return True
    is_narrow = _width(gemms[0]) <= _WIDEST_EARLY
    return is_narrow and all(flow.are_ready_before(gemm.right, first.anchor) for gemm in gemms)


def _width(gemm: GemmNode) -> float:
    """Of its result, over that of A."""
    return size_at(gemm.problem.n) / size_at(gemm.problem.k)
