"""Which stored decision may be served, and which can guide a new search."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from . import fingerprint, generator, store
from .build import pool
from .decision import Candidate, Decision, Finalist
from .kernels import FAMILIES, source_of
from .problem import Gpu, Problem
from .search.runoff import Rival
from .search.verdict import verdict
from .settings import Search, Settings

_NEAR = 3  # doublings, over all sizes; from further away a winner says less than the model does


def key_of(problem: Problem, gpu: Gpu) -> store.Key:
    return store.Key(problem, gpu.name, gpu.sms)


def matching(
    problem: Problem,
    gpu: Gpu,
    conditions: store.Conditions,
    rivals: Collection[Rival],
    settings: Settings,
) -> Decision | None:
    """The decision that tuning under these very conditions has reached before."""
    decision = store.load(settings.cache_dir, key_of(problem, gpu), conditions)
    if decision is None:
        return None
    usable = usable_finalists(decision, gpu, rivals, settings.search)
    return _served(decision, usable) if len(usable) == len(decision.finalists) else None


def most_thorough(
    problem: Problem, gpu: Gpu, rivals: Collection[Rival], settings: Settings
) -> Decision | None:
    """Whatever search made it, so long as its kernels are still those that were checked."""
    entries = sorted(store.entries(settings.cache_dir, key_of(problem, gpu)), key=_effort)
    if any(rival.backend == "aten" for rival in rivals):
        entries.sort(key=_met_library)  # a winner that never met it may be slower than not tuning
    for entry in reversed(entries):
        if entry.conditions.kernels != fingerprint.kernels():
            continue
        usable = {
            finalist: candidate
            for finalist, candidate in usable_finalists(
                entry.decision, gpu, rivals, settings.search
            ).items()
            if candidate is None or _builds_as_before(candidate, entry, gpu, settings)
        }
        if decision := _served(entry.decision, usable) or _judged_again(entry.decision, usable):
            return decision
    return None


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
    )


def _builds_as_before(
    candidate: Candidate, entry: store.Entry, gpu: Gpu, settings: Settings
) -> bool:
    source = source_of(candidate, entry.key.problem)
    if pool.obstacle(source, settings) is not None:
        return False
    toolchain = pool.toolchain_for(source.compiler, gpu.arch)
    # Without a compiler, there is no obstacle only if the binary is in the cache.
    return isinstance(toolchain, str) or toolchain.version in entry.conditions.toolchain


def _served(decision: Decision, usable: dict[Finalist, Candidate | None]) -> Decision | None:
    for finalist, candidate in usable.items():
        if finalist.name == decision.choice:
            return replace(decision, source="stored", winner=finalist.backend, candidate=candidate)
    return None


def _judged_again(decision: Decision, usable: dict[Finalist, Candidate | None]) -> Decision | None:
    """For an entry whose winner may not be used now: its other finalists' times still hold."""
    if not any(usable.values()):
        return None
    winner, reason = verdict(list(usable))
    reason = f"{reason}; the stored winner, {decision.choice}, cannot be used here"
    return _served(replace(decision, choice=winner.name, reason=reason), usable)
