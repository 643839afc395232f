"""Where a problem's decision is looked for and left: with the other ranks, and in the store."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator

from .. import store
from ..core.decision import Decision
from ..core.settings import Search, Settings
from ..profiler.workload import Workload
from ..runtime import artifacts
from ..store import recall
from ..system import journal
from . import ranks
from .dependency import Dependency, topic_of
from .ranks import Outcome

_watchers: list[dict[str, Outcome]] = []


@contextlib.contextmanager
def watching() -> Iterator[dict[str, Outcome]]:
    """Collects what is settled in the block, by topic. That includes a fusion's lesser contests."""
    _watchers.append({})
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


class DecisionCache:
    def __init__(self, workload: Workload, search: Search, settings: Settings) -> None:
        self.key = recall.key_of(workload.problem, workload.gpu)
        self.provisional = False
        """Whether a later compile may do better: memory or time was short, for instance."""
        self._outcome: Outcome | None = None
        self._workload, self._settings = workload, settings
        self._conditions = recall.conditions_of(workload.gpu, search, workload.rivals, settings)
        self._topic = topic_of(self.key, self._conditions)

    @property
    def dependency(self) -> Dependency | None:
        """Once there is a decision, unless its outcome is provisional."""
        if self._outcome is None or self._outcome.provisional:
            return None
        return Dependency.of(self._topic, self._outcome.entry)

    def unfinished(self, budget: int | None) -> Decision | None:
        """The stored decision, if its search ran out of time, or had a smaller budget than this."""
        if not (self._settings.use_store and self._can_resume()):
            return None
        found = self._stored()
        if found is None:
            return None
        stored = found[1]
        was_narrower = (stored.budget or math.inf) < (budget or math.inf)
        return stored if stored.unfinished or was_narrower else None

    def known(self, *, besides: Decision | None = None) -> Decision | None:
        """From another rank, or from the store."""
        first = ranks.first_outcome(self._topic)
        decision = None if first is None else self._adopt(first)
        if decision is None and self._settings.use_store:
            found = self._stored()
            if found and found[1] != besides:
                decision = self._agreed(Outcome(found[0], provisional=False), found[1])
        journal.count(store_hits=decision is not None)
        return decision

    def file(self, decision: Decision, *, provisional: bool) -> Decision:
        """This process's own, which stands unless another rank was first."""
        own = Outcome(store.Entry(self.key, self._conditions, decision), provisional)
        agreed = self._agreed(own, decision)
        if agreed is decision:
            self._save(own)
        return agreed

    def file_rechecked(self, entry: store.Entry, *, provisional: bool) -> Decision | None:
        """A stored decision whose kernels have just been checked, if this compile can use it."""
        own = Outcome(entry, provisional)
        self._save(own)
        found = recall.served([entry], self._workload.gpu, self._workload.rivals, self._settings)
        journal.count(store_hits=found is not None)
        return found and self._agreed(own, found[1])

    def announce(self) -> None:
        """Tells those who are watching now, and may not have been when it was settled."""
        assert self._outcome is not None
        for settled in _watchers:
            settled[self._topic] = self._outcome

    def _can_resume(self) -> bool:
        """Whether these settings leave time for a search, and its result could be kept."""
        settings = self._settings
        limits = (settings.total_time_limit_s, self._conditions.search.time_limit_s)
        directory = store.directory_of(settings.cache_dir, self.key)
        is_read_only = directory.exists() and not os.access(directory, os.W_OK)
        return not (settings.why_not_tuning or 0 in limits or is_read_only)

    def _stored(self) -> tuple[store.Entry, Decision] | None:
        workload = self._workload
        return recall.stored(
            self.key, self._conditions, workload.gpu, workload.rivals, self._settings
        )

    def _agreed(self, own: Outcome, decision: Decision) -> Decision:
        first = ranks.agree(self._topic, own)
        if first is not own and (theirs := self._adopt(first)):
            return theirs
        self._settle(own, decision)
        return decision

    def _adopt(self, first: Outcome) -> Decision | None:
        workload, entry = self._workload, first.entry
        found = recall.served([entry], workload.gpu, workload.rivals, self._settings)
        if found is None:
            journal.warn_once(
                f"for {workload.problem} this rank cannot use {entry.decision.choice}, which "
                "another has chosen: import the same file on every host"
            )
            return None
        self._save(first)
        self._settle(first, found[1])
        return found[1]

    def _save(self, outcome: Outcome) -> None:
        if self._settings.use_store and not outcome.provisional:
            store.save(self._settings.cache_dir, outcome.entry)

    def _settle(self, outcome: Outcome, decision: Decision) -> None:
        self.provisional = outcome.provisional or (decision.unfinished and self._can_resume())
        winner, gpu = outcome.entry.decision.choice, self._workload.gpu
        if decision.choice != winner and recall.lacks_winner(outcome.entry, gpu, self._settings):
            self.provisional = True  # or a cached graph would outlast the import that mends it
            journal.warn_once(
                f"{decision.problem} runs {decision.choice} in place of {winner}, whose binary is "
                "missing: import the same file on every host"
            )
        if not outcome.provisional:
            artifacts.note_entry(outcome.entry)
        self._outcome = outcome
        self.announce()
