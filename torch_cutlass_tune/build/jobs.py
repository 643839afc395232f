"""Runs a bounded number of jobs at once, and those that someone waits for first.

Each job has a thread that only waits on a compile process, since two NVRTC threads in one process
are no faster than one. They are daemons, so that an exit does not wait for nvcc.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

_Waiting = dict[Path, tuple[Callable[[], None], int]]


class JobQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._needed: _Waiting = {}
        self._unneeded: _Waiting = {}

    def add(self, name: Path, job: Callable[[], None], most_at_once: int) -> None:
        with self._lock:
            self._unneeded[name] = job, most_at_once
            self._start_what_fits()

    def hurry(self, name: Path) -> None:
        with self._lock:
            if name in self._unneeded:
                self._needed[name] = self._unneeded.pop(name)

    def drop_unneeded(self) -> list[Path]:
        with self._lock:
            dropped, self._unneeded = self._unneeded, {}
        return list(dropped)

    def _start_what_fits(self) -> None:
        while waiting := self._needed or self._unneeded:
            name, (job, most_at_once) = next(iter(waiting.items()))
            if self._running >= most_at_once:
                return
            threading.Thread(None, self._run, "cutlass_tune_build", (job,), daemon=True).start()
            del waiting[name]
            self._running += 1

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        finally:
            with self._lock:
                self._running -= 1
                self._start_what_fits()
