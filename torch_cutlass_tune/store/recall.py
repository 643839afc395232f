"""Which stored decision may be served, and which can guide a new search."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .. import store
from ..build import cache, pool
from ..build.source import Source
from ..core.decision import Candidate, Decision, Finalist
from ..core.problem import Gpu, Problem
from ..core.settings import Search, Settings
from ..kernels import FAMILIES, source_of
from ..search import generator
from ..search.plan import effective
from ..search.runoff import Rival
from ..search.verdict import judged_again
from ..system.files import digest
from . import fingerprint

_NEAR = 3  # doublings, over all sizes; from further away a winner says less than the model does


def key_of(problem: Problem, gpu: Gpu) -> store.Key:
    return store.Key(problem, gpu.name, gpu.sms)


def conditions_of(
    gpu: Gpu, search: Search, rivals: Iterable[Rival], settings: Settings
) -> store.Conditions:
    return store.Conditions(
        fingerprint.kernels(),
        fingerprint.tuner(),
        fingerprint.toolchain(gpu, settings),
        str(torch.__version__),
        search,
        digest(sorted(rival.name for rival in rivals)),
    )


def stored(
    key: store.Key,
    conditions: store.Conditions,
    gpu: Gpu,
    rivals: Collection[Rival],
    settings: Settings,
) -> tuple[store.Entry, Decision] | None:
    """As ``served``, among the stored entries that may be served under these conditions."""
    if settings.search.level == 0:
        entries = store.entries(settings.cache_dir, key)
    else:
        entries = list(filter(None, [store.load(settings.cache_dir, key, conditions)]))
    return served(entries, gpu, rivals, settings)


def is_stored(problem: Problem, gpu: Gpu, rivals: Collection[Rival], settings: Settings) -> bool:
    """Whether an entry would be served to a compile with these rivals."""
    conditions = conditions_of(gpu, effective(settings.search, gpu), rivals, settings)
    return stored(key_of(problem, gpu), conditions, gpu, rivals, settings) is not None


def served(
    entries: Iterable[store.Entry], gpu: Gpu, rivals: Collection[Rival], settings: Settings
) -> tuple[store.Entry, Decision] | None:
    """The best of these that this compile can use, and its decision as it is used."""
    serve = _whatever_its_search if settings.search.level == 0 else _whole
    for entry in best_first(entries, rivals):
        if decision := serve(entry, gpu, rivals, settings):
            return entry, decision
    return None


def best_first(entries: Iterable[store.Entry], rivals: Collection[Rival]) -> list[store.Entry]:
    has_library = any(rival.backend == "aten" for rival in rivals)

    def merit(entry: store.Entry) -> tuple[bool, int, bool, int]:
        measured, finalists = _effort(entry)
        is_current = entry.conditions.kernels == fingerprint.kernels()
        # A winner that never met the library may be slower than not tuning.
        return has_library and _met_library(entry), measured, is_current, finalists

    return sorted(entries, key=merit)[::-1]


def _whole(
    entry: store.Entry, gpu: Gpu, rivals: Collection[Rival], settings: Settings
) -> Decision | None:
    usable = usable_finalists(entry.decision, gpu, rivals, settings.search)
    return _served(entry.decision, usable) if len(usable) == len(entry.decision.finalists) else None


def _whatever_its_search(
    entry: store.Entry, gpu: Gpu, rivals: Collection[Rival], settings: Settings
) -> Decision | None:
    """So long as its kernels are still those that were checked."""
    if entry.conditions.kernels != fingerprint.kernels():
        return None
    usable = usable_finalists(entry.decision, gpu, rivals, settings.search)
    sources = {f: source_of(ours, entry.key.problem) for f, ours in usable.items() if ours}
    for finalist, source in sources.items():
        if not can_be_had(source, entry, settings):
            del usable[finalist]
    decision = _served(entry.decision, usable)
    if decision is None and any(usable.values()):
        decision = _served(judged_again(entry.decision, list(usable)), usable)
    if decision is None or all(builds_as_before(s, entry, settings) for s in sources.values()):
        return decision
    return replace(decision, built_by=cache.marks(entry.conditions.toolchain))


def precedents(problem: Problem, gpu: Gpu, settings: Settings) -> Iterator[Candidate]:
    """Our best candidate of each stored problem of about this size, nearest first."""
    near = [
        entry
        for entry in store.recent_entries(settings.cache_dir)
        if (entry.key.gpu, entry.key.sms) == (gpu.name, gpu.sms)
        and _distance(entry.key.problem, problem) <= _NEAR
    ]
    near.sort(key=_effort, reverse=True)
    for entry in sorted(near, key=lambda entry: _distance(entry.key.problem, problem)):
        ours = {str(m): m.candidate for m in entry.decision.measured}
        if finalists := [f for f in entry.decision.finalists if f.name in ours]:
            yield ours[min(finalists, key=lambda f: f.time_us + f.spaced_time_us).name]


def _effort(entry: store.Entry) -> tuple[int, int]:
    return len(entry.decision.measured), len(entry.decision.finalists)


def _met_library(entry: store.Entry) -> bool:
    return any(finalist.backend == "aten" for finalist in entry.decision.finalists)


def _distance(one: Problem, other: Problem) -> float:
    sizes = zip(*((p.batch, p.m, p.n, p.k) for p in (one, other)), strict=True)
    return sum(abs(math.log2(a) - math.log2(b)) for a, b in sizes)


def usable_finalists(
    decision: Decision, gpu: Gpu, rivals: Collection[Rival], search: Search
) -> dict[Finalist, Candidate | None]:
    """A file's text goes no further unless it names something that this compile could run."""
    ours = {("cutlass", str(m)): m.candidate for m in decision.measured}
    theirs = {(rival.backend, rival.name) for rival in rivals}
    return {
        finalist: ours.get(name)
        for finalist in decision.finalists
        if (name := (finalist.backend, finalist.name)) in theirs
        or (name in ours and is_offered(ours[name], decision.problem, gpu, search))
    }


def is_offered(candidate: Candidate, problem: Problem, gpu: Gpu, search: Search) -> bool:
    if candidate.family not in (search.families or FAMILIES):
        return False
    family = FAMILIES[candidate.family]
    return (
        generator.is_allowed(candidate.kernel, search)
        and family.refusal(problem, gpu) is None
        and candidate in dict(family.estimates(problem, gpu, [candidate.swizzle]))
        and generator.may_split(candidate, problem, search)
    )


def lacks_winner(entry: store.Entry, gpu: Gpu, settings: Settings) -> bool:
    """Whether its winner is a kernel of ours that is allowed here, but cannot be had."""
    usable = usable_finalists(entry.decision, gpu, (), settings.search)
    winner = next((ours for f, ours in usable.items() if f.name == entry.decision.choice), None)
    return bool(winner and not can_be_had(source_of(winner, entry.key.problem), entry, settings))


def can_be_had(source: Source, entry: store.Entry, settings: Settings) -> bool:
    """Whether this machine can build, or has been given, the binary that was checked."""
    marks = cache.marks(entry.conditions.toolchain)
    return builds_as_before(source, entry, settings) or bool(
        cache.built_elsewhere(settings.cache_dir, source, marks)
    )


def builds_as_before(source: Source, entry: store.Entry, settings: Settings) -> bool:
    toolchain = pool.toolchain_for(source.compiler, source.arch)
    if isinstance(toolchain, str):
        is_as_before = f"no {source.compiler}," in entry.conditions.toolchain
    else:
        is_as_before = toolchain.version in entry.conditions.toolchain.split("; ")
    return is_as_before and pool.obstacle(source, settings) is None


def _served(decision: Decision, usable: dict[Finalist, Candidate | None]) -> Decision | None:
    for finalist, candidate in usable.items():
        if finalist.name == decision.choice:
            own: dict[str, Any] = {"fused": (), "alternatives": (), "built_by": ""}  # not a file's
            return replace(
                decision, source="stored", winner=finalist.backend, candidate=candidate, **own
            )
    return None
