"""Runs a bounded number of jobs at once, and those that someone waits for first.

Each job has a thread that only waits on a compile process, since two NVRTC threads in one process
are no faster than one. They are daemons, so that an exit does not wait for nvcc.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from ..system import bounded
from .source import BuildError

_T = TypeVar("_T")


class Urgency(enum.IntEnum):
    LIKELY = 1
    AWAITED = 2
    """By a search, which may give up."""
    NEEDED = 3


def run_within(limit_s: float, job: Callable[[], _T], pending: Future[_T]) -> None:
    """Gives ``pending`` the job's outcome, or a ``BuildError`` when the time is up.

    A job that is stuck is left behind on its thread, so that it keeps no place in the queue.
    """
    try:
        pending.set_result(bounded.call(job, limit_s))
    except bounded.NoAnswerError as error:
        pending.set_exception(BuildError(f"the build did not end: {error}"))
    except BaseException as error:
        pending.set_exception(error)


@dataclass
class _Waiting:
    job: Callable[[], None]
    most_at_once: int
    urgency: Urgency


class JobQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: dict[Hashable, _Waiting] = {}

    def add(
        self, name: Hashable, job: Callable[[], None], most_at_once: int, urgency: Urgency
    ) -> None:
        with self._lock:
            self._waiting[name] = _Waiting(job, most_at_once, urgency)
            self._start_what_fits()

    def hurry(self, name: Hashable, urgency: Urgency) -> None:
        with self._lock:
            if name in self._waiting and self._waiting[name].urgency < urgency:
                self._waiting[name] = self._waiting.pop(name)  # behind those that are as urgent
                self._waiting[name].urgency = urgency
                self._start_what_fits()

    def drop_unneeded(self) -> list[Hashable]:
        with self._lock:
            dropped = [name for name, w in self._waiting.items() if w.urgency < Urgency.NEEDED]
            for name in dropped:
                del self._waiting[name]
        return dropped

    def _start_what_fits(self) -> None:
        while self._waiting:
            name, first = max(self._waiting.items(), key=lambda item: item[1].urgency)
            if self._running >= first.most_at_once:
                return
            arguments = (first.job,)
            threading.Thread(None, self._run, "cutlass_tune_build", arguments, daemon=True).start()
            del self._waiting[name]
            self._running += 1

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        finally:
            with self._lock:
                self._running -= 1
                self._start_what_fits()
