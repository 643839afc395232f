"""Where candidates lie in the space: their kinds, its corners, and who neighbours whom."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter

from ..core.decision import Candidate
from ..kernels import tiling_of

_WIDE = 192
_swizzle, _split = attrgetter("swizzle"), attrgetter("split")


def kind_of(candidate: Candidate) -> Hashable:
    """Times vary smoothly within a kind, so refinement finds its way there but seldom across."""
    return candidate.family, tiling_of(candidate).kind, candidate.split > 1


def interior(ranked: Sequence[Candidate]) -> list[Candidate]:
    """Those whose tile area, swizzle and split are not their kind's least or greatest.

    An axis with fewer than three values has no inside, and rules nothing out.
    """
    inside: set[Candidate] = set()
    for members in _by(kind_of, ranked).values():
        for axis in (_area, _swizzle, _split):
            values = sorted(set(map(axis, members)))
            members = [c for c in members if len(values) < 3 or axis(c) in values[1:-1]]
        inside.update(members)
    return [candidate for candidate in ranked if candidate in inside]


def probes(ranked: Sequence[Candidate]) -> list[Candidate]:
    """The best-ranked interior candidate of each kind, and the best with a wide tile."""
    inside = interior(ranked)
    chosen = {members[0] for members in _by(kind_of, inside).values()}
    chosen.update([c for c in inside if tiling_of(c).tile_n >= _WIDE][:1])
    return [candidate for candidate in inside if candidate in chosen]


def unlike(chosen: Iterable[Candidate], ranked: Sequence[Candidate]) -> list[Candidate]:
    """The best-ranked of each kind and tile area that none of those ``chosen`` has."""

    def shape(candidate: Candidate) -> Hashable:
        return kind_of(candidate), _area(candidate)

    known = set(map(shape, chosen))
    return [members[0] for own, members in _by(shape, ranked).items() if own not in known]


def counterpart(like: Candidate, options: Sequence[Candidate]) -> Candidate:
    """The first of ``options`` that is run most nearly as ``like`` is."""
    return max(
        options,
        key=lambda c: (c.split == like.split, c.raster == like.raster, c.swizzle == like.swizzle),
    )


def neighbours(centre: Candidate, ranked: Sequence[Candidate]) -> list[Candidate]:
    """Those one step away in tile, cluster, swizzle, raster order or split, best-ranked first."""
    by_kernel = _by(lambda c: c.kernel, [c for c in ranked if c.family == centre.family])
    others = [members[0] for kernel, members in by_kernel.items() if kernel != centre.kernel]
    near = {counterpart(centre, by_kernel[c.kernel]) for c in _nearby_kernels(centre, others)}
    near.update(_other_arguments(centre, by_kernel.get(centre.kernel, [])))
    return [candidate for candidate in ranked if candidate in near]


def _other_arguments(centre: Candidate, siblings: Sequence[Candidate]) -> Iterator[Candidate]:
    def differs_only_in(name: str, other: Candidate) -> bool:
        fields = ("swizzle", "raster", "split")
        return [f for f in fields if getattr(other, f) != getattr(centre, f)] == [name]

    yield from (c for c in siblings if differs_only_in("raster", c))
    yield from _beside(centre, [c for c in siblings if differs_only_in("swizzle", c)], _swizzle)
    yield from _beside(centre, [c for c in siblings if differs_only_in("split", c)], _split)


def _nearby_kernels(centre: Candidate, others: Sequence[Candidate]) -> Iterator[Candidate]:
    """The same tile in another cluster or schedule, and the next tiles in this cluster."""
    here = tiling_of(centre)
    akin = []
    for other in others:
        there = tiling_of(other)
        same_cluster = (there.cluster_m, there.cluster_n) == (here.cluster_m, here.cluster_n)
        if (there.tile_m, there.tile_n) == (here.tile_m, here.tile_n):
            if same_cluster or there.kind == here.kind:
                yield other
        elif same_cluster and there.kind == here.kind:
            akin.append(other)

    yield from _beside(centre, [c for c in akin if _height(c) == here.tile_m], _width)
    for row in _by(_height, list(_beside(centre, akin, _height))).values():
        yield min(row, key=lambda c: abs(math.log(_width(c) / here.tile_n)))


def _beside(
    centre: Candidate, options: Sequence[Candidate], axis: Callable[[Candidate], int]
) -> Iterator[Candidate]:
    """Those with the next lower or the next higher value on an axis."""
    values, here = set(map(axis, options)), axis(centre)
    lower = max((value for value in values if value < here), default=None)
    higher = min((value for value in values if value > here), default=None)
    return (option for option in options if axis(option) in (lower, higher))


def _height(candidate: Candidate) -> int:
    return tiling_of(candidate).tile_m


def _width(candidate: Candidate) -> int:
    return tiling_of(candidate).tile_n


def _area(candidate: Candidate) -> int:
    tiling = tiling_of(candidate)
    return tiling.tile_m * tiling.tile_n


def _by(
    key: Callable[[Candidate], Hashable], candidates: Sequence[Candidate]
) -> dict[Hashable, list[Candidate]]:
    groups: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(key(candidate), []).append(candidate)
    return groups
