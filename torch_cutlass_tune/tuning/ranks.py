"""How the ranks of a job come to the same decisions: in its key-value store, the first writer wins.

Nothing here is a collective or waits for another rank, which may have other graphs, or be dead.
"""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from ..store import Entry
from ..system.journal import warn_once
from . import job_store
from .job_store import Keys


@dataclass(frozen=True)
class Outcome:
    """What a rank has reached for one problem."""

    entry: Entry
    provisional: bool


@dataclass(frozen=True)
class _Posted:
    outcome: Outcome
    attempt: int

    def has_lapsed(self, attempt: int) -> bool:
        """What shaped a provisional outcome may have passed, so a restarted job tries again."""
        return self.outcome.provisional and self.attempt < attempt


def is_in_job() -> bool:
    return job_store.is_available()


def first_outcome(topic: str) -> Outcome | None:
    """That of the first rank to settle the topic, if one has."""

    def read(keys: Keys) -> Outcome | None:
        first = _decoded(keys.get(topic))
        return None if first is None or first.has_lapsed(keys.attempt) else first.outcome

    return job_store.ask(read)


def agree(topic: str, own: Outcome) -> Outcome:
    """``own``, unless another rank was first.

    A rank that could not tune does not stop the others, nor does a decision that will not be
    stored when the job's one purpose is to store them.
    """
    if own.entry.decision.source == "skipped" or (own.provisional and job_store.is_joined()):
        return first_outcome(topic) or own

    def post(keys: Keys) -> Outcome:
        text = msgspec.json.encode(_Posted(own, keys.attempt))
        found = keys.offer(topic, text)
        if found != text and (old := _decoded(found)) and old.has_lapsed(keys.attempt):
            found = keys.offer(topic, text, replacing=found)
        first = None if found == text else _decoded(found)
        return own if first is None else first.outcome

    return job_store.ask(post) or own


def peek(key: str) -> bytes | None:
    """The key's value in this attempt of the job, if it has one."""
    return job_store.ask(lambda keys: keys.get(f"{keys.attempt}/{key}"))


def offer(key: str, value: bytes) -> bytes:
    """The key's first value in this attempt of the job. Outside a job, that is ``value``."""
    return job_store.ask(lambda keys: keys.offer(f"{keys.attempt}/{key}", value)) or value


def _decoded(text: bytes | None) -> _Posted | None:
    try:
        return msgspec.json.decode(text, type=_Posted) if text else None
    except msgspec.DecodeError as error:
        warn_once(f"another rank's decision is ignored, because it cannot be read: {error}")
        return None
