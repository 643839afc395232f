"""How the ranks of a job come to the same decisions: in its key-value store, the first writer wins.

Nothing here is a collective or waits for another rank, which may have other graphs, or be dead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import torch.distributed as dist

from .journal import warn_once
from .store import Entry

_PREFIX = "cutlass_tune/"

_joined: list[Any] = []
_lost: list[Any] = []


@dataclass(frozen=True)
class Outcome:
    """What a rank has reached for one problem."""

    entry: Entry
    provisional: bool


def is_in_job() -> bool:
    return _job_store() is not None


@contextlib.contextmanager
def joined(job_store: Any) -> Iterator[None]:
    """For the ranks of ``cutlass-tune tune``, which have a store but no process group."""
    _joined.append(job_store)
    try:
        yield
    finally:
        _joined.pop()


def first_outcome(topic: str) -> Outcome | None:
    """That of the first rank to settle the topic, if one has."""
    return _decoded(peek(topic))


def agree(topic: str, own: Outcome) -> Outcome:
    """``own``, unless another rank was first.

    A rank that could not tune does not stop the others, nor does a decision that will not be
    stored when the job's one purpose is to store them.
    """
    if not is_in_job() or own.entry.decision.source == "skipped" or (own.provisional and _joined):
        return first_outcome(topic) or own
    text = msgspec.json.encode(own)
    first = offer(topic, text)
    return own if first == text else _decoded(first) or own


def peek(key: str) -> bytes | None:
    key = _PREFIX + key
    return _ask(lambda job: job.get(key) if job.check([key]) else None)  # `get` alone would wait


def offer(key: str, value: bytes) -> bytes:
    """The key's first value. Outside a job, that is ``value``."""
    return _ask(lambda job: job.compare_set(_PREFIX + key, "", value)) or value


def _job_store() -> Any | None:
    if _joined:
        job = _joined[-1]
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        job = dist.distributed_c10d._get_default_store()
    else:
        return None
    return None if any(job is lost for lost in _lost) else job


def _ask(question: Callable[[Any], bytes | None]) -> bytes | None:
    if (job := _job_store()) is None:
        return None
    try:
        return question(job)
    except RuntimeError as error:  # its host has died, or it is a stand-in without these calls
        _lost.append(job)
        cause = str(error).partition("\n")[0]
        warn_once(f"this rank now chooses kernels alone, because the job's store failed: {cause}")
        return None


def _decoded(text: bytes | None) -> Outcome | None:
    try:
        return msgspec.json.decode(text, type=Outcome) if text else None
    except msgspec.DecodeError as error:
        warn_once(f"another rank's decision is ignored, because it cannot be read: {error}")
        return None
