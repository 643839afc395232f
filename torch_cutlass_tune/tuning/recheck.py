"""Lets level 0 use a decision whose binaries are gone, as they are after an upgrade.

Its times still hold, but a kernel that was built anew has not been checked. So its finalists are
built and checked once, and the decision is stored again for the kernels of today.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import store
from ..build import pool
from ..core.decision import Candidate, Failure
from ..core.problem import Gpu, Problem
from ..core.settings import Search, Settings
from ..kernels import source_of
from ..kernels.cute.epilogue.program import Program
from ..search.runoff import Rival
from ..search.verdict import judged_again
from ..store import fingerprint, recall


@dataclass(frozen=True)
class Recheck:
    entry: store.Entry
    gpu: Gpu
    settings: Settings

    @functools.cached_property
    def offered(self) -> list[Candidate]:
        """Its finalists that this release still has, whatever the settings allow for now."""
        usable = recall.usable_finalists(self.entry.decision, self.gpu, (), Search())
        return list(filter(None, usable.values()))

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """Those of them that this machine can build."""
        sources = {c: source_of(c, self.entry.key.problem) for c in self.offered}
        return [c for c in self.offered if pool.obstacle(sources[c], self.settings) is None]

    @property
    def cannot_build_winner(self) -> bool:
        """Whether only this machine's compilers stand in the way of the stored winner."""
        return self.entry.decision.choice in {
            str(c) for c in self.offered if c not in self.candidates
        }

    def successor(
        self, passed: Collection[Candidate], failures: Collection[Failure] = ()
    ) -> store.Entry | None:
        """The entry with only those of our finalists that passed, unless it has no winner then."""
        decision, names = self.entry.decision, set(map(str, passed))
        finalists = tuple(
            f for f in decision.finalists if f.backend != "cutlass" or f.name in names
        )
        if not any(finalist.name == decision.choice for finalist in finalists):
            if not passed:
                return None
            decision = judged_again(decision, finalists)
            candidate = next((c for c in passed if str(c) == decision.choice), None)
            decision = replace(decision, candidate=candidate)
        families = tuple(sorted({candidate.family for candidate in passed})) or None
        builders = replace(self.settings, search=Search(families=families))
        conditions = replace(
            self.entry.conditions,
            kernels=fingerprint.kernels(),
            toolchain=fingerprint.toolchain(self.gpu, builders),
            tuner=self.entry.conditions.name,  # matches no search, so only level 0 serves it
        )
        decision = replace(decision, finalists=finalists, failures=(*decision.failures, *failures))
        return store.Entry(self.entry.key, conditions, decision)


def due(
    problem: Problem, gpu: Gpu, rivals: Collection[Rival], settings: Settings
) -> Recheck | None:
    """For the best stored entry that could be served, unless that can be served as it is."""
    if settings.search.level > 0 or not settings.use_store:
        return None
    for entry in recall.best_first(_entries(problem, gpu, settings), rivals):
        can_be_served = recall.served([entry], gpu, rivals, settings) is not None
        if can_be_served and not recall.lacks_winner(entry, gpu, settings):
            return None
        recheck = Recheck(entry, gpu, settings)
        if can_be_served and recheck.cannot_build_winner:
            return None
        hoped = recheck.successor(recheck.candidates)
        if hoped and recall.served([hoped], gpu, rivals, settings):
            return recheck
    return None


def why_unusable(problem: Problem, gpu: Gpu, settings: Settings) -> str | None:
    """Why level 0 serves none of the problem's stored decisions, if there are any."""
    rechecks = [Recheck(entry, gpu, settings) for entry in _entries(problem, gpu, settings)]
    if not rechecks:
        return None
    if any(recheck.candidates for recheck in rechecks):
        return "these settings allow none of the stored finalists"
    for recheck in rechecks:
        for candidate in recheck.offered:
            obstacle = pool.obstacle(source_of(candidate, problem), settings)
            return f"the stored winner cannot be built here ({str(obstacle).splitlines()[0]})"
    return "this release no longer has the stored winner's kernel"


def _entries(problem: Problem, gpu: Gpu, settings: Settings) -> list[store.Entry]:
    key = recall.key_of(problem, gpu)
    return store.entries(settings.cache_dir, key) or list(_rounded_otherwise(key, settings))


def _rounded_otherwise(key: store.Key, settings: Settings) -> Iterator[store.Entry]:
    """Entries for the same fusion from a release that rounded at other steps of it.

    A rounding is part of a fusion's key, but costs too little to change the winner.
    """
    if key.problem.epilogue is None:
        return
    wanted, suffix = _name_without_roundings(key), Program.of(key.problem).suffix
    for path in store.files(settings.cache_dir):
        if _name_in(path) == wanted and (entry := store.read(path)):
            # A fused kernel's name ends in the hash of its steps.
            text = json.dumps(entry.to_fields()).replace(
                Program.of(entry.key.problem).suffix, suffix
            )
            decision = store.Entry.from_fields(json.loads(text)).decision
            conditions = replace(entry.conditions, kernels="")
            yield store.Entry(key, conditions, replace(decision, problem=key.problem))


@functools.cache
def _name_in(path: Path) -> str | None:
    entry = store.read(path)
    return _name_without_roundings(entry.key) if entry and entry.key.problem.epilogue else None


def _name_without_roundings(key: store.Key) -> str:
    assert key.problem.epilogue is not None
    problem = replace(key.problem, epilogue=key.problem.epilogue.without_roundings())
    return replace(key, problem=problem).name
