"""Lock files, by which the processes that share a cache or a host take turns."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from . import permissions

LONGEST_WAIT_S = 1800
"""Whatever patience a caller has: the holder may be a process that was stopped."""

_POLL_S = 0.05

_semaphores: dict[Hashable, threading.Semaphore] = {}


def of_host() -> Path:
    """The directory for ranks that share cores or a card, whatever cache each has."""
    return Path(tempfile.gettempdir(), _name_on_host())


@contextlib.contextmanager
def one_of(paths: Sequence[Path], patience_s: float = 60) -> Iterator[bool]:
    """Holds the first of these locks that is free, and yields whether one was had in time.

    A holder that dies gives up its lock.
    """
    give_up = time.monotonic() + min(LONGEST_WAIT_S, patience_s)
    directory = paths[0].parent
    is_of_host = directory.name == _name_on_host()
    mode = permissions.PRIVATE if is_of_host else permissions.directory_mode(directory)
    with contextlib.ExitStack() as held:
        try:
            permissions.make_directory(directory, mode)
            while not (is_held := any(_try_lock(path, mode, held) for path in paths)):
                if time.monotonic() >= give_up:
                    break
                time.sleep(_POLL_S)
        except OSError:
            # A read-only cache, or a file system without locks: this process's threads take turns.
            left_s = give_up - time.monotonic()
            is_held = held.enter_context(among_threads(tuple(paths), len(paths), left_s))
        yield is_held


@contextlib.contextmanager
def among_threads(name: Hashable, places: int, patience_s: float) -> Iterator[bool]:
    """Holds one of so many places in this process, and yields whether one was had in time."""
    semaphore = _semaphores.setdefault((name, places), threading.Semaphore(places))
    is_held = semaphore.acquire(timeout=max(0, min(LONGEST_WAIT_S, patience_s)))
    try:
        yield is_held
    finally:
        if is_held:
            semaphore.release()


def _name_on_host() -> str:
    return f"torch_cutlass_tune-{os.getuid()}"


def _try_lock(path: Path, directory_mode: int, held: contextlib.ExitStack) -> bool:
    """Raises ``OSError`` where files cannot be locked.

    The filelock package does not: by version and by error, it reports the lock as taken, or it
    takes a leftover file for a holder.
    """
    import fcntl  # here, so that the package can be imported on Windows

    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with contextlib.ExitStack() as attempt:
        descriptor = os.open(path, flags, permissions.file_mode(directory_mode))
        attempt.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        # Closing would not release it while a forked child has the descriptor too.
        attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        held.push(attempt.pop_all())
    return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_semaphores.clear)  # their holders are the parent's threads
