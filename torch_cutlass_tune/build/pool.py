"""Builds kernels in parallel, each at most once.

Two NVRTC threads in one process are no faster than one, so each thread here only waits on a
compile process. Those end with their build: nothing is left running between compiles.
"""

from __future__ import annotations

import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from .. import journal
from ..settings import Settings
from . import cache
from .nvrtc import compile_source
from .source import Binary, BuildError, Source
from .toolchain import Toolchain, find_toolchain

_lock = threading.Lock()
_builds: dict[Path, Future[Binary]] = {}


def build(source: Source, settings: Settings) -> Future[Binary]:
    """Start getting the binary, from the cache or the compiler. Fails with ``BuildError``."""
    toolchain = find_toolchain()
    ready: Future[Binary] = Future()
    if isinstance(toolchain, str):
        ready.set_exception(BuildError(toolchain))
        return ready

    path = cache.binary_path(settings.cache_dir, source, toolchain)
    with _lock:
        known = _builds.get(path)
        # A failure is tried again: the process may only have been short of memory.
        if known is not None and not (known.done() and known.exception()):
            return known
        if (binary := cache.load(path)) is not None:
            ready.set_result(binary)
            _builds[path] = ready
        else:
            _builds[path] = _executor(settings.build_jobs).submit(_compile, source, toolchain, path)
        return _builds[path]


def wait_for(pending: Future[Binary]) -> Binary:
    """As ``result()``, whose stored error would keep the caller's frames and tensors alive."""
    if isinstance(error := pending.exception(), BuildError):
        raise BuildError(str(error))
    return pending.result()


def _compile(source: Source, toolchain: Toolchain, path: Path) -> Binary:
    binary = compile_source(source, toolchain)
    journal.count(builds=1)
    cache.save(path, source, binary)
    return binary


@functools.cache
def _executor(jobs: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(jobs, thread_name_prefix="cutlass_tune_build")


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, so it must not wait for them."""
    global _lock
    _lock = threading.Lock()
    _builds.clear()
    _executor.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
