"""Calls to the job's key-value store: each has a time limit, and knows the job's attempt."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ..config import job
from ..system import bounded
from ..system.journal import warn_once

Answer = TypeVar("Answer")

TIME_LIMIT_S = 20
"""For an answer. It leaves room for connecting, which may include a slow name lookup."""

_PREFIX = "cutlass_tune/"


@dataclass(frozen=True)
class Keys:
    """Our part of the store. Its methods block, so they are only for use within ``ask``."""

    client: Any
    attempt: int = 0
    """The same on all ranks, and greater after a restart of the job."""

    def get(self, key: str) -> bytes | None:
        key = _PREFIX + key
        return self.client.get(key) if self.client.check([key]) else None  # `get` alone would wait

    def offer(self, key: str, value: bytes, replacing: bytes | None = None) -> bytes:
        """Sets the key if it has no value, or the one to replace. Returns its value afterwards."""
        return self.client.compare_set(_PREFIX + key, replacing or "", value)


class _Connection:
    def __init__(self) -> None:
        self.has_failed = False
        self.own_client: Any | None = None
        self._entered: tuple[job.Member, int] | None = None

    def keys(self, store: Any, member: job.Member) -> Keys:
        if self.own_client is None and _is_tcp(store):
            # A client serves one call at a time. On the job's own, we would queue behind a thread
            # in `wait`, and the job would queue behind a call that we have given up on.
            self.own_client = store.clone()
        client = store if self.own_client is None else self.own_client
        return Keys(client, self._attempt(Keys(client), member))

    def _attempt(self, keys: Keys, member: job.Member) -> int:
        """Counts restarts in the store, which outlives them.

        torchrun's own count differs between hosts, and ignores a host that joins or leaves. So each
        rank signs in to the latest attempt. One that finds it to be of other processes begins the
        next, and the other ranks follow.
        """
        latest = keys.get("attempt")
        attempt = int(latest or 0)
        if self._entered != (member, attempt):
            is_new = self._entered is None or self._entered[0] != member
            if not _sign_in(keys, member, attempt) and is_new:
                attempt = int(keys.offer("attempt", b"%d" % (attempt + 1), replacing=latest))
                _sign_in(keys, member, attempt)
            self._entered = member, attempt
        return attempt


_joined: list[Any] = []
# Weak, since a store that we kept alive would keep its server and its port.
_connections: weakref.WeakKeyDictionary[Any, _Connection] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def joined(store: Any) -> Iterator[None]:
    """For the ranks of ``cutlass-tune tune``, which have a store but no process group."""
    _joined.append(store)
    try:
        yield
    finally:
        _joined.pop()


def is_joined() -> bool:
    return bool(_joined)


def is_available() -> bool:
    return _current() is not None


def ask(question: Callable[[Keys], Answer]) -> Answer | None:
    """``None`` outside a job. A store that fails, or does not answer in time, is asked no more."""
    if (store := _current()) is None:
        return None
    connection, member = _connections.setdefault(store, _Connection()), _member()
    try:
        return bounded.call(lambda: question(connection.keys(store, member)), TIME_LIMIT_S)
    except (RuntimeError, OSError) as error:  # its host is dead or stopped, or it lacks these calls
        connection.has_failed = True
        cause = str(error).partition("\n")[0]
        warn_once(f"this rank now chooses kernels alone, because the job's store failed: {cause}")
        return None


def _current() -> Any | None:
    if _joined:
        store = _joined[-1]
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        store = dist.distributed_c10d._get_default_store()
    else:
        return None
    return None if store in _connections and _connections[store].has_failed else store


def _member() -> job.Member:
    if _joined:
        rank = job.rank()
        return job.member(rank.number, rank.of)
    return job.member(dist.get_rank(), dist.get_world_size())


def _is_tcp(store: Any) -> bool:
    """Other stores wait without a lock, and a ``FileStore`` would count a clone as a rank."""
    from torch._C._distributed_c10d import PrefixStore, TCPStore  # not in every build of torch

    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return isinstance(store, TCPStore)


def _sign_in(keys: Keys, member: job.Member, attempt: int) -> bool:
    """False if the attempt has another size, or another process for this rank or this host."""
    facts = {"ranks": str(member.ranks)}
    if member.host is not None:
        facts[f"host/{member.host}"] = member.restarts
    facts[f"rank/{member.rank}"] = f"{_name_of_process(os.getpid())} {member.restarts}"
    return all(
        keys.offer(f"attempt/{attempt}/{key}", fact.encode()) == fact.encode()
        for key, fact in facts.items()
    )


@functools.cache
def _name_of_process(pid: int) -> str:
    """Unique, as the id alone is not across hosts and containers."""
    return f"{pid}-{uuid.uuid4().hex}"


def _forget_parents_clients() -> None:
    for connection in _connections.values():
        connection.own_client = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_clients)
