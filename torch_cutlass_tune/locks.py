"""Lock files, by which the processes that share a cache or a host take turns."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from .files import make_private_directory

_POLL_S = 0.05


def of_host() -> Path:
    """The directory for ranks that share cores or a card, whatever cache each has."""
    return Path(tempfile.gettempdir(), f"torch_cutlass_tune-{os.getuid()}")


@contextlib.contextmanager
def one_of(paths: Sequence[Path], patience_s: float = math.inf) -> Iterator[bool]:
    """Holds the first of these locks that is free, and yields whether one was had in time.

    A holder that dies gives up its lock.
    """
    give_up = time.monotonic() + patience_s
    with contextlib.ExitStack() as held:
        try:
            make_private_directory(paths[0].parent)
            while not (is_held := any(_try_lock(path, held) for path in paths)):
                if time.monotonic() >= give_up:
                    break
                time.sleep(_POLL_S)
        except (OSError, NotImplementedError):
            # A read-only cache, or a file system without locks: this process's threads take turns.
            is_held = held.enter_context(_thread_locks(tuple(paths)))
        yield is_held


def _try_lock(path: Path, held: contextlib.ExitStack) -> bool:
    try:
        held.enter_context(filelock.FileLock(path, timeout=0, mode=0o600))
    except filelock.Timeout:
        return False
    return True


@functools.cache
def _thread_locks(paths: tuple[Path, ...]) -> threading.Semaphore:
    return threading.Semaphore(len(paths))
