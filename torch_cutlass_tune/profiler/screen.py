"""The ``Screen`` of a real search: builds candidates, and has the worker vet and time them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace

from ..build import pool
from ..build.jobs import Urgency
from ..build.source import Binary, BuildError
from ..core.decision import Candidate, Failure
from ..core.settings import Settings
from ..kernels import source_of
from ..system import devices, journal, locks
from ..system.deadline import Deadline
from . import stage, worker
from .failures import failure_of
from .worker import Result, WorkerError
from .workload import Workload

TIMEOUT_S = 10
"""For one candidate, plus a thousand times what a good kernel should take."""

_LEAST_TIMEOUT_S = 2
_SET_UP_TIMEOUT_S = 180  # importing torch and loading cuBLAS from a cold network disk
_TURN_PATIENCE_S = 5

OUT_OF_MEMORY = "there is not enough free GPU memory to time it"

Checked = dict[tuple[str, int], bool]
"""For a kernel and its split of K, whether it has passed every check at the sizes of a range."""


def turn_on_gpu(
    workload: Workload, settings: Settings, patience_s: float
) -> contextlib.AbstractContextManager[bool]:
    """Processes that share a card time in turns, or each would slow the other."""
    directory = locks.of_host() if settings.shares_host else settings.cache_dir / "locks"
    path = directory / f"{devices.identity(workload.device)}.lock"
    return locks.one_of([path], min(patience_s, _TURN_PATIENCE_S))


class WorkerScreen:
    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        deadline: Deadline,
        advance: Callable[[], None],
        checked: Checked,
    ) -> None:
        self.trouble: str | None = None
        """Why nothing more can be timed, if the cause is not the deadline."""
        self.was_hindered = False
        """Whether a later run would do better: it met an unexplained fault."""
        self._workload = replace(workload, rivals={}, sequel=None)
        self._settings = settings
        self._deadline = deadline
        self._advance = advance
        self._checked = checked
        self._binaries: dict[str, Future[Binary]] = {}
        self._is_set_up = False
        self._vetted: set[Candidate] = set()
        """Those that the running worker can time."""

    def binary_of(self, candidate: Candidate) -> Binary:
        return pool.wait_for(self._build(candidate))

    def prepare(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            pool.build(source_of(candidate, self._workload.problem), self._settings, Urgency.LIKELY)

    def time(self, candidates: Sequence[Candidate]) -> dict[Candidate, float | Failure]:
        failures: dict[Candidate, Failure] = {}
        while ready := self._vet_all(candidates, failures):
            try:
                return {**failures, **self._race(ready)}
            except WorkerError as error:
                failures |= self._culprits(ready, error)
        return dict(failures)

    def check(self, candidates: Sequence[Candidate]) -> tuple[list[Candidate], list[Failure]]:
        """Those that are correct, and the failures of the others. Nothing is timed."""
        failures: dict[Candidate, Failure] = {}
        return self._vet_all(candidates, failures), list(failures.values())

    def close(self) -> None:
        """Frees the worker's operands, to make room for the runoff's."""
        if self._is_set_up:
            with contextlib.suppress(WorkerError):
                worker.shared.call(stage.clear, timeout_s=TIMEOUT_S)
        self._is_set_up = False
        self._vetted.clear()

    def _build(self, candidate: Candidate) -> Future[Binary]:
        if candidate.kernel not in self._binaries:
            source = source_of(candidate, self._workload.problem)
            self._binaries[candidate.kernel] = pool.build(source, self._settings, Urgency.AWAITED)
        return self._binaries[candidate.kernel]

    def _vet_all(
        self, candidates: Sequence[Candidate], failures: dict[Candidate, Failure]
    ) -> list[Candidate]:
        """Those that are ready to be timed. A restart loses the ones before, so they come last."""
        for needed in candidates:
            self._build(needed)  # while the worker is set up
        waiting = [c for c in candidates if c not in failures and c not in self._vetted]
        while waiting and self._set_up() and (candidate := self._first_built(waiting)):
            waiting.remove(candidate)
            vetted_before = [c for c in candidates if c in self._vetted]
            if failure := self._vet(candidate):
                failures[candidate] = failure
                waiting += [c for c in vetted_before if c not in self._vetted]
        return [c for c in candidates if c in self._vetted and c not in failures]

    def _set_up(self) -> bool:
        """Whether another candidate can be tried."""
        if self.trouble is not None or self._deadline.left_s == 0:
            return False
        if not self._is_set_up:
            card = devices.identity(self._workload.device)
            timeout_s = min(_SET_UP_TIMEOUT_S, self._deadline.left_s)
            try:
                failure = worker.shared.call(
                    stage.set_up, self._workload, card, timeout_s=timeout_s
                )
            except WorkerError as error:
                self.trouble = str(error) if self._deadline.left_s else None
                return False
            if failure is not None:
                worker.shared.stop()
                is_short = failure.kind == "out_of_memory"
                self.trouble = OUT_OF_MEMORY if is_short else f"{failure.name}: {failure.detail}"
            self._is_set_up = failure is None
        return self._is_set_up

    def _first_built(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Waits for any of their builds to end, but not past the deadline."""
        builds = [self._binaries[candidate.kernel] for candidate in candidates]
        patience_s = min(self._deadline.left_s, threading.TIMEOUT_MAX)
        ended = futures.wait(builds, patience_s, futures.FIRST_COMPLETED).done
        return next((c for c in candidates if self._binaries[c.kernel] in ended), None)

    def _vet(self, candidate: Candidate) -> Failure | None:
        self._advance()
        try:
            failure = self._call(stage.vet, candidate, self.binary_of(candidate))
        except BuildError as error:
            return failure_of(candidate, error, "build")
        except WorkerError as error:
            failure = Failure(str(candidate), error.kind, str(error))
        if failure is None:
            self._vetted.add(candidate)
            self._checked.setdefault((candidate.kernel, candidate.split), True)
        else:
            self._restart()  # its context or its memory may be ruined
            self._report(candidate, failure)
        return failure

    def _race(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        try:
            return self._call(stage.time, candidates, count=len(candidates))
        except WorkerError:
            self._restart()
            raise

    def _call(self, function: Callable[..., Result], *arguments: object, count: int = 1) -> Result:
        with turn_on_gpu(self._workload, self._settings, self._deadline.left_s):
            # A hang must leave time to start again, and to time the others.
            timeout_s = min(TIMEOUT_S, max(_LEAST_TIMEOUT_S, self._deadline.left_s / 2))
            timeout_s += count * self._workload.guess_us / 1000
            return worker.shared.call(function, *arguments, timeout_s=timeout_s)

    def _restart(self) -> None:
        worker.shared.stop()
        self._is_set_up = False
        self._vetted.clear()

    def _culprits(self, suspects: list[Candidate], error: WorkerError) -> dict[Candidate, Failure]:
        """Those that fail when timed alone. If none does, none of them can be trusted."""
        culprits: dict[Candidate, Failure] = {}
        for suspect in suspects if len(suspects) > 1 else ():
            try:
                if self._vet_all([suspect], culprits):
                    self._race([suspect])
            except WorkerError as own:
                culprits[suspect] = Failure(str(suspect), own.kind, str(own))
        if not culprits:
            self.was_hindered |= len(suspects) > 1
            culprits = {c: Failure(str(c), error.kind, str(error)) for c in suspects}
        for culprit, failure in culprits.items():
            self._report(culprit, failure)
        return culprits

    def _report(self, candidate: Candidate, failure: Failure) -> None:
        self._checked[candidate.kernel, candidate.split] = False
        if failure.kind != "launch":  # which is usual for a kernel that a card has no room for
            journal.warn_once(
                f"{failure.name} is not used for {self._workload.problem}: "
                f"{failure.kind}: {failure.detail}"
            )
