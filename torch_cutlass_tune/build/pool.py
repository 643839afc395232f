"""Builds kernels in parallel, each at most once."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ..core.settings import Settings
from ..system import journal, locks
from ..system.files import digest
from . import cache, machine, nvcc, nvrtc
from .jobs import JobQueue, Urgency, run_within
from .nvcc_toolchain import Nvcc, find_nvcc
from .source import Binary, BuildError, Compiler, RejectedError, Source
from .toolchain import Toolchain, find_toolchain

# For another process that builds the same kernel. Then we build it too: writes are atomic.
_LOCK_PATIENCE_S: dict[Compiler, float] = {"nvrtc": 30, "nvcc": 300}
# From a job's start. Its steps have their own limits, so these are for one that is stuck.
_JOB_LIMIT_S: dict[Compiler, float] = {"nvrtc": 600, "nvcc": 3600}
_BESIDE_LIMIT_S = 600
_WAIT_LIMIT_S = 1800  # for a result, which includes the time in the queue

_lock = threading.Lock()
_builds: dict[Path, Future[Binary]] = {}
_queue = JobQueue()
_interrupts = 0


def toolchain_for(compiler: Compiler, arch: str) -> Toolchain | Nvcc | str:
    """The toolchain, or what is missing and how to get it."""
    return find_nvcc(arch) if compiler == "nvcc" else find_toolchain()


def version(compiler: Compiler, arch: str, settings: Settings) -> str:
    """Changes whenever the binaries that can be had do."""
    toolchain = toolchain_for(compiler, arch)
    if isinstance(toolchain, str):
        return f"no {compiler}, libraries {digest(cache.names(settings.cache_dir, compiler))}"
    return toolchain.version


def obstacle(source: Source, settings: Settings) -> BuildError | None:
    """The error with which ``build`` would fail at once, if it would."""
    toolchain = toolchain_for(source.compiler, source.arch)
    if isinstance(toolchain, str):
        return None if cache.built_elsewhere(settings.cache_dir, source) else BuildError(toolchain)
    reason = cache.rejection(cache.binary_path(settings.cache_dir, source, toolchain))
    return None if reason is None else RejectedError(reason)


def cached(source: Source, settings: Settings, marks: str = "") -> tuple[Path, Binary] | None:
    """The binary that is there: from a toolchain with one of these marks, or else from ours."""
    if marks and (found := cache.built_elsewhere(settings.cache_dir, source, marks)):
        return found
    toolchain = toolchain_for(source.compiler, source.arch)
    if isinstance(toolchain, str):
        return cache.built_elsewhere(settings.cache_dir, source)
    path = cache.binary_path(settings.cache_dir, source, toolchain)
    return (path, binary) if (binary := cache.load(path)) else None


def build(source: Source, settings: Settings, urgency: Urgency = Urgency.NEEDED) -> Future[Binary]:
    """Start getting the binary, from the cache or the compiler. Fails with ``BuildError``."""
    toolchain = toolchain_for(source.compiler, source.arch)
    pending: Future[Binary] = Future()
    if isinstance(toolchain, str):
        if found := cache.built_elsewhere(settings.cache_dir, source):
            pending.set_result(found[1])
        else:
            pending.set_exception(BuildError(toolchain))
        return pending

    path = cache.binary_path(settings.cache_dir, source, toolchain)
    with _lock:
        known = _builds.get(path)
        if known is None or _may_pass(known):
            _builds[path] = pending
            if (binary := cache.load(path)) is not None:
                pending.set_result(binary)
            else:
                job = _Job(source, toolchain, path, settings, _interrupts)
                run = functools.partial(run_within, _JOB_LIMIT_S[source.compiler], job.run, pending)
                _queue.add(path, run, settings.build_jobs, urgency)
        _queue.hurry(path, urgency)
        return _builds[path]


def warm_up(source: Source) -> None:
    """Prepares, in the background, for builds of sources like this one."""
    if source.compiler == "nvrtc" and isinstance(toolchain := find_toolchain(), Toolchain):
        nvrtc.warm_up(source, toolchain)


def run_beside(job: Callable[[], object], settings: Settings) -> Future[object]:
    """Other compiling that a search waits for, within the same limit of jobs.

    The future always ends: with a ``BuildError``, if the job is stuck.
    """
    pending: Future[object] = Future()

    def on_a_core() -> object:
        with _core(settings):
            return job()

    run = functools.partial(run_within, _BESIDE_LIMIT_S, on_a_core, pending)
    _queue.add(pending, run, settings.build_jobs, Urgency.AWAITED)
    return pending


def drop_unneeded() -> None:
    """Forget the jobs of searches, if they have not started."""
    with _lock:
        for name in _queue.drop_unneeded():
            pending = name if isinstance(name, Future) else _builds[cast(Path, name)]
            pending.set_exception(BuildError("the build was called off"))


def interrupt() -> None:
    """Also stops the compilers, which Ctrl-C does not reach."""
    global _interrupts
    _interrupts += 1
    drop_unneeded()
    nvcc.stop_all()
    nvrtc.stop_all()


def wait_for(pending: Future[Binary]) -> Binary:
    """As ``result()``, whose stored error would keep the caller's frames and tensors alive."""
    if not wait([pending], _WAIT_LIMIT_S).done:
        raise BuildError(f"the build did not end within {_WAIT_LIMIT_S} s")
    if isinstance(error := pending.exception(), BuildError):
        raise type(error)(str(error))
    return pending.result()


def _core(settings: Settings) -> contextlib.AbstractContextManager[object]:
    return machine.core() if settings.shares_host else contextlib.nullcontext()


def _may_pass(build: Future[Binary]) -> bool:
    """Such a failure is tried again: the process may only have been short of memory."""
    return build.done() and not isinstance(build.exception(), RejectedError | None)


@dataclass(frozen=True)
class _Job:
    source: Source
    toolchain: Toolchain | Nvcc
    path: Path
    settings: Settings
    interrupts_before: int

    def run(self) -> Binary:
        patience_s = _LOCK_PATIENCE_S[self.source.compiler]
        with locks.one_of([self.path.with_suffix(".lock")], patience_s):
            # Another process may build it during either wait.
            if binary := self._outcome_in_cache():
                return binary
            with self._memory(), _core(self.settings):
                return self._outcome_in_cache() or self._build()

    def _outcome_in_cache(self) -> Binary | None:
        if (reason := cache.rejection(self.path)) is not None:
            raise RejectedError(reason)
        return cache.load(self.path)

    def _memory(self) -> contextlib.AbstractContextManager[None]:
        if isinstance(self.toolchain, Toolchain):
            return contextlib.nullcontext()
        return machine.slot(self.settings.cache_dir, nvcc.JOB_BYTES)

    def _build(self) -> Binary:
        try:
            binary = self._compile()
        except RejectedError as error:
            cache.save_rejection(self.path, self.source, str(error))
            raise
        journal.count(builds=1)
        cache.save(self.path, self.source.symbol, binary)
        return binary

    def _compile(self) -> Binary:
        if self.interrupts_before != _interrupts:
            raise BuildError("the build was called off")
        if isinstance(self.toolchain, Toolchain):
            return nvrtc.compile_source(self.source, self.toolchain)
        return nvcc.compile_source(self.source, self.toolchain)


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, so it must not wait for them."""
    global _lock, _queue
    _lock, _queue = threading.Lock(), JobQueue()
    _builds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
