"""The way of one GEMM: the store, else builds and contest, then the store again."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import torch

from . import devices, fingerprint, journal, store
from .build.pool import build
from .build.source import Binary
from .decision import Candidate, Decision
from .files import digest
from .kernels import source_of
from .profiler.bench import Arena, GpuBench
from .profiler.progress import progress_bar
from .search.contest import hold_contest
from .settings import Settings


class Tuning:
    """One problem with its entrants. Their builds start at once; ``finish`` times them."""

    def __init__(self, arena: Arena, candidates: list[Candidate], settings: Settings) -> None:
        self.provisional = False
        """Whether something that may pass, such as a lack of memory, shaped the decision."""
        self._arena = arena
        self._settings = settings
        self._key = store.Key(arena.problem, arena.gpu.name, arena.gpu.sms)
        self._conditions = store.Conditions(
            fingerprint.sources(),
            fingerprint.toolchain(arena.gpu, settings),
            str(torch.__version__),
            settings.search,
            digest(sorted(rival.name for rival in arena.rivals)),
        )
        self._binaries: dict[str, Future[Binary]] = {}

        start = time.perf_counter()
        self._candidates = candidates
        self.decision = self._stored()
        """The decision, once there is one."""
        if self.decision is None:
            self._binaries = {c.kernel: self._build(c) for c in self._candidates}
        journal.count(tuning_seconds=time.perf_counter() - start)

    def finish(self, wait_for_rivals: Callable[[], object] = lambda: None) -> Decision:
        if self.decision is None:
            start = time.perf_counter()
            steps = len(self._binaries) + len(self._candidates) + len(self._arena.rivals) + 1
            with progress_bar(f"tuning {self._arena.problem}", steps) as advance:
                for binary in self._binaries.values():
                    binary.exception()  # waits; the contest reports a failure
                    advance()
                paused = time.perf_counter()
                wait_for_rivals()
                start += time.perf_counter() - paused
                self.decision = self._contest(advance)
            journal.count(tuning_seconds=time.perf_counter() - start)

            self.provisional = self.decision.source == "skipped" or any(
                failure.kind == "build" for failure in self.decision.failures
            )
            if self.decision.source == "skipped":
                journal.warn_once(f"{self._arena.problem} is not tuned: {self.decision.reason}")
            if self._settings.use_store and not self.provisional:
                entry = store.Entry(self._key, self._conditions, self.decision)
                store.save(self._settings.cache_dir, entry)
        return self.decision

    def _build(self, candidate: Candidate) -> Future[Binary]:
        return build(source_of(candidate), self._settings)

    def _stored(self) -> Decision | None:
        if not self._settings.use_store:
            return None
        decision = store.load(self._settings.cache_dir, self._key, self._conditions)
        if decision is None:
            return None
        # A file's text goes no further unless it names something that this contest would run.
        known = {str(c): replace(decision, winner="cutlass", candidate=c) for c in self._candidates}
        for rival in self._arena.rivals:
            known[rival.name] = replace(decision, winner=rival.backend, candidate=None)
        names = [finalist.name for finalist in decision.finalists]
        if decision.choice not in names or not all(str(name) in known for name in names):
            return None
        journal.count(store_hits=1)
        return known[str(decision.choice)]

    def _contest(self, advance: Callable[[], None]) -> Decision:
        arena = self._arena
        if devices.is_capturing():
            return Decision.skipped(arena.problem, "a CUDA graph is being captured")
        try:
            with arena.real_tensors():
                bench = GpuBench(arena, self._binaries, advance)
                return hold_contest(arena.problem, self._candidates, list(arena.rivals), bench)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return Decision.skipped(arena.problem, "there is not enough free GPU memory to time it")
