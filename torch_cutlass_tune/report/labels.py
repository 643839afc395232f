"""What tells apart the entries whose problems print alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from ..core.problem import Operand
from ..store import Entry
from ..store.bundle import is_current
from ..system.files import digest

_HASH = 6  # characters

Facets = dict[str, str]


def distinctions(entries: Sequence[Entry]) -> list[tuple[str, ...]]:
    """For each entry, phrases such as ``level 3``. There are none if its name is its own."""
    phrases: list[tuple[str, ...]] = [() for _ in entries]
    # Each tier speaks only for those that the tiers before it have left alike. Of two entries
    # for one problem, an outdated one is marked as such, and needs no more.
    for tier in (_layout, _search, _versions, _hashes):
        groups = [
            (e.key.gpu, e.key.sms, str(e.key.problem), said, tier is _layout or is_current(e))
            for e, said in zip(entries, phrases, strict=True)
        ]
        facets = [tier(entry) for entry in entries]
        seen = defaultdict(set)
        for group, own in zip(groups, facets, strict=True):
            for facet, value in own.items():
                seen[group, facet].add(value)
        phrases = [
            (*said, *(f"{facet} {own[facet]}" for facet in own if len(seen[group, facet]) > 1))
            for group, said, own in zip(groups, phrases, facets, strict=True)
        ]
    return phrases


def layout_of(entry: Entry) -> list[str]:
    """All that the problem's name leaves out."""
    return [f"{facet} {value}" for facet, value in _layout(entry).items()]


def search_of(entry: Entry) -> list[str]:
    return [f"{facet} {value}" for facet, value in _search(entry).items()]


def _layout(entry: Entry) -> Facets:
    problem = entry.key.problem
    epilogue = problem.epilogue and digest(asdict(problem.epilogue))[:_HASH]
    return {
        "A": _strides(problem.a, problem.batched),
        "B": _strides(problem.b, problem.batched),
        "bias": _strides(problem.bias, problem.batched),
        "alpha": _plain(problem.alpha),
        "beta": _plain(problem.beta),
        "TF32": _plain(problem.tf32),
        "epilogue": _plain(epilogue),
        **({"scales": digest(asdict(problem.groups))[:_HASH]} if problem.groups else {}),
        **({"routing": digest(asdict(problem.experts))[:_HASH]} if problem.experts else {}),
        **({"combined": digest(asdict(problem))[:_HASH]} if problem.is_combined else {}),
    }


def _search(entry: Entry) -> Facets:
    search = entry.conditions.search
    fields = {"level": search.level, **asdict(search)}
    return {name: _plain(value) for name, value in fields.items()}


def _versions(entry: Entry) -> Facets:
    conditions = entry.conditions
    return {
        "torch": conditions.torch,
        "toolchain": conditions.toolchain,
        "rivals": conditions.rivals[:_HASH],
    }


def _hashes(entry: Entry) -> Facets:
    return {"release": digest([entry.conditions.kernels, entry.conditions.tuner])[:_HASH]}


def _strides(operand: Operand | None, batched: bool) -> str:
    if operand is None:
        return "none"
    strides = operand.strides if batched else operand.strides[1:]
    return f"strides {_plain(strides)}{'' if operand.aligned else ' unaligned'}"


def _plain(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else str(value)
