"""The decisions that a compiled graph rests on. It must not be served once they have changed."""

from __future__ import annotations

import re
from dataclasses import asdict, astuple, dataclass, replace

from .. import store
from ..core.settings import Settings
from ..runtime import artifacts
from ..system.files import digest
from . import ranks

_COMMENT = "# cutlass_tune: rests on "
_LINE = re.compile(rf"^{_COMMENT}{' '.join(['([0-9a-f]{32})'] * 4)}$", re.M)


def topic_of(key: store.Key, conditions: store.Conditions) -> str:
    """What the ranks of a job agree on. At level 0 they build nothing, with whichever compiler."""
    if conditions.search.level == 0:
        conditions = replace(conditions, toolchain="")
    return digest([key.name, asdict(conditions)])


@dataclass(frozen=True)
class Dependency:
    topic: str
    key: str
    conditions: str
    """With ``key``, names the entry's file."""
    stamp: str

    @classmethod
    def of(cls, topic: str, entry: store.Entry) -> Dependency:
        return cls(topic, entry.key.name, entry.conditions.name, _stamp(entry))

    @property
    def comment(self) -> str:
        """A line of generated code."""
        return _COMMENT + " ".join(astuple(self))

    def holds(self, settings: Settings) -> bool:
        """Not if an import has replaced the decision, or another rank was first with another."""
        entry = None
        if settings.use_store:
            entry = store.read(store.path_of(settings.cache_dir, self.key, self.conditions))
        if entry is None:
            return not ranks.is_in_job()  # it has nothing to show to the other ranks
        if _stamp(entry) != self.stamp:
            return False
        artifacts.note_entry(entry)
        return _stamp(ranks.agree(self.topic, ranks.Outcome(entry, False)).entry) == self.stamp


def dependencies_in(code: str) -> list[Dependency]:
    return [Dependency(*names) for names in _LINE.findall(code)]


def _stamp(entry: store.Entry) -> str:
    decision = entry.decision
    return digest([decision.choice, [(f.name, float(f.time_us)) for f in decision.finalists]])
