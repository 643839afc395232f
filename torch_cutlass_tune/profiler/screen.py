"""The ``Screen`` of a real search: builds candidates, and has the worker vet and time them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from .. import devices, journal, locks
from ..build import pool
from ..build.source import Binary, BuildError
from ..deadline import Deadline
from ..decision import Candidate, Failure
from ..kernels import source_of
from ..settings import Settings
from . import stage, worker
from .arena import Arena
from .failures import failure_of
from .worker import WorkerError

TIMEOUT_S = 10
"""For one candidate, plus a thousand times what a good kernel should take."""

_SET_UP_TIMEOUT_S = 180  # importing torch and loading cuBLAS from a cold network disk
_TURN_PATIENCE_S = 5

OUT_OF_MEMORY = "there is not enough free GPU memory to time it"


def turn_on_gpu(
    arena: Arena, settings: Settings, patience_s: float
) -> contextlib.AbstractContextManager[bool]:
    """Processes that share a card and a cache time in turns, or each would slow the other."""
    path = settings.cache_dir / "locks" / f"{devices.identity(arena.device)}.lock"
    return locks.one_of([path], min(patience_s, _TURN_PATIENCE_S))


class WorkerScreen:
    def __init__(
        self, arena: Arena, settings: Settings, deadline: Deadline, advance: Callable[[], None]
    ) -> None:
        self.trouble: str | None = None
        """Why nothing more can be timed, if the cause is not the deadline."""
        self._arena = replace(arena, rivals={})
        self._settings = settings
        self._deadline = deadline
        self._advance = advance
        self._timeout_s = TIMEOUT_S + arena.guess_us / 1000
        self._binaries: dict[str, Future[Binary]] = {}
        self._vetted: set[Candidate] | None = None
        """Those that the running worker can time. ``None`` until it has this problem set up."""

    def binary_of(self, candidate: Candidate) -> Binary:
        return pool.wait_for(self._binaries[candidate.kernel])

    def prepare(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            pool.prefetch(source_of(candidate), self._settings)

    def time(self, candidates: Sequence[Candidate]) -> dict[Candidate, float | Failure]:
        for candidate in candidates:
            if candidate.kernel not in self._binaries:
                self._binaries[candidate.kernel] = pool.build(source_of(candidate), self._settings)

        failures: dict[Candidate, Failure] = {}
        while ready := self._vet_all(candidates, failures):
            try:
                return {**failures, **self._race(ready)}
            except WorkerError as error:
                failures |= self._culprits(ready, error)
        return dict(failures)

    def close(self) -> None:
        """Frees the worker's operands, to make room for the runoff's."""
        if self._vetted is not None:
            self._vetted = None
            with contextlib.suppress(WorkerError):
                worker.shared.call(stage.clear, timeout_s=self._timeout_s)

    def _vet_all(
        self, candidates: Sequence[Candidate], failures: dict[Candidate, Failure]
    ) -> list[Candidate]:
        """Those that are ready to be timed. A restart loses the ones before, so they come last."""
        waiting = [c for c in candidates if c not in failures]
        passed: list[Candidate] = []
        while waiting and self._set_up():
            candidate = waiting.pop(0)
            if candidate not in (self._vetted or ()) and (failure := self._vet(candidate)):
                failures[candidate] = failure
            elif candidate in (self._vetted or ()):
                passed.append(candidate)
            if self._vetted is None:
                waiting, passed = [*waiting, *passed], []
        return [c for c in candidates if c in (self._vetted or ()) and c not in failures]

    def _set_up(self) -> bool:
        """Whether another candidate can be tried."""
        if self.trouble is not None or self._deadline.left_s == 0:
            return False
        if self._vetted is None:
            card = devices.identity(self._arena.device)
            timeout_s = min(_SET_UP_TIMEOUT_S, self._deadline.left_s)
            try:
                failure = worker.shared.call(stage.set_up, self._arena, card, timeout_s=timeout_s)
            except WorkerError as error:
                self.trouble = str(error) if self._deadline.left_s else None
                return False
            if failure is not None:
                worker.shared.stop()
                is_short = failure.kind == "out_of_memory"
                self.trouble = OUT_OF_MEMORY if is_short else f"{failure.name}: {failure.detail}"
                return False
            self._vetted = set()
        return True

    def _vet(self, candidate: Candidate) -> Failure | None:
        """Without a failure, it is now among the vetted, unless the time ran out."""
        left_s = self._deadline.left_s
        binary = self._binaries[candidate.kernel]
        if not concurrent.futures.wait([binary], None if math.isinf(left_s) else left_s).done:
            return None
        self._advance()
        # A little past the deadline, since ending the worker would lose all that it has vetted.
        timeout_s = min(self._timeout_s, self._deadline.left_s + 1)
        try:
            arguments = candidate, self.binary_of(candidate)
            with turn_on_gpu(self._arena, self._settings, self._deadline.left_s):
                failure = worker.shared.call(stage.vet, *arguments, timeout_s=timeout_s)
        except BuildError as error:
            return failure_of(candidate, error, "build")
        except WorkerError as error:
            self._vetted = None
            if error.kind == "timeout" and timeout_s < self._timeout_s:
                return None
            failure = Failure(str(candidate), error.kind, str(error))
        if failure is None:
            self._vetted = {*(self._vetted or ()), candidate}
        else:
            worker.shared.stop()  # its context or its memory may be ruined
            self._vetted = None
            self._report(failure)
        return failure

    def _race(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        timeout_s = self._timeout_s + len(candidates) * self._arena.guess_us / 1000
        try:
            with turn_on_gpu(self._arena, self._settings, self._deadline.left_s):
                return worker.shared.call(stage.time, candidates, timeout_s=timeout_s)
        except WorkerError:
            self._vetted = None
            raise

    def _culprits(self, suspects: list[Candidate], error: WorkerError) -> dict[Candidate, Failure]:
        """Those that fail when timed alone. If none does, none of them can be trusted."""
        culprits: dict[Candidate, Failure] = {}
        for suspect in suspects if len(suspects) > 1 else ():
            try:
                if self._vet_all([suspect], culprits):
                    self._race([suspect])
            except WorkerError as own:
                culprits[suspect] = Failure(str(suspect), own.kind, str(own))
        culprits = culprits or {c: Failure(str(c), error.kind, str(error)) for c in suspects}
        for failure in culprits.values():
            self._report(failure)
        return culprits

    def _report(self, failure: Failure) -> None:
        if failure.kind != "launch":  # which is usual for a kernel that a card has no room for
            journal.warn_once(
                f"{failure.name} is not used for {self._arena.problem}: "
                f"{failure.kind}: {failure.detail}"
            )
