"""The way of one GEMM: other ranks or the store, else the search, then the two of them again."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from . import devices, journal, peers, recall, store
from .build import pool
from .build.jobs import Urgency
from .deadline import PER_PROCESS, Deadline, spending
from .decision import Decision, Failure
from .docket import Docket, watching
from .kernels import source_of
from .levels import LEVELS
from .profiler import worker
from .profiler.arena import Arena
from .profiler.bench import GpuBench, runoff_seconds
from .profiler.progress import progress_bar
from .profiler.screen import OUT_OF_MEMORY, WorkerScreen, turn_on_gpu
from .search.explore import Findings, explore
from .search.plan import Plan
from .search.runoff import decide
from .search.verdict import without_graphs
from .settings import Settings

_OVERRUN_S = 10  # by which the holder of a lock may pass its limit, finishing what it had started


class MissError(RuntimeError):
    """No decision is stored, and ``cutlass_tune_on_miss`` is ``"error"``."""


class Tuning:
    """One problem. Its builds start at once, and ``finish`` does the rest."""

    def __init__(self, arena: Arena, plan: Plan, settings: Settings) -> None:
        self._was_hindered = False
        self._arena = arena
        self._plan = plan
        self._settings = settings
        self._runoff_s = runoff_seconds(arena, LEVELS[plan.search.level])
        with spending():
            self.docket = Docket(arena, plan.search, settings)
            self.decision = self.docket.known()
            """The decision, once there is one."""
            if self.decision is None and (declined := self._declined()):
                self.decision = self._file(declined)
            if self.decision is None:
                worker.shared.warm_up()
                for candidate in plan.first_builds:
                    pool.build(source_of(candidate, arena.problem), settings, Urgency.LIKELY)
                for candidate in plan.worth_idle_cores:
                    pool.build(source_of(candidate, arena.problem), settings, Urgency.SPARE)

    def finish(self, wait_for_rivals: Callable[[], object] = lambda: None) -> Decision:
        if self.decision is None:
            try:
                if self._deadline().left_s:
                    with watching() as lesser:  # a fusion's alternatives tune their own GEMMs
                        wait_for_rivals()
                    self._was_hindered |= any(outcome.provisional for outcome in lesser.values())
                with contextlib.ExitStack() as held:
                    with spending():
                        has_lock = held.enter_context(self._lock())
                    with spending():
                        self.decision = self.docket.known() or self._file(self._attempt(has_lock))
            except BaseException:  # Ctrl-C, above all
                pool.interrupt()
                worker.shared.shut_down()
                raise
        self.docket.announce()
        return self.decision if self._settings.uses_graphs else without_graphs(self.decision)

    def _file(self, decision: Decision) -> Decision:
        is_hindered = self._was_hindered or any(failure.may_pass for failure in decision.failures)
        return self.docket.file(decision, provisional=is_hindered or decision.source == "skipped")

    def _declined(self) -> Decision | None:
        """What a miss leads to, unless it is tuning."""
        problem, settings = self._arena.problem, self._settings
        lack = "none is stored" if settings.use_store else "Inductor's settings bypass the store"
        if settings.on_miss == "error" and not settings.record_file:
            raise MissError(
                f"{problem} on {self._arena.gpu.name} needs a decision that fits these settings, "
                f"but {lack} ({settings.cache_dir}), and cutlass_tune_on_miss is 'error': tune it "
                "first with 'tune', or set 'fallback'"
            )
        if cause := settings.why_not_tuning:
            if peers.is_in_job() and not settings.record_file:
                journal.warn_once(f"this rank has no decision for {problem}; others may have one")
            return Decision.skipped(problem, f"it needs a decision, but {lack} and {cause}")
        deadline = self._deadline()
        return None if deadline.left_s else self._skip(_out_of_time(deadline))

    def _deadline(self) -> Deadline:
        return Deadline.starting_now(
            self._plan.search.time_limit_s, self._settings.total_time_limit_s
        )

    def _lock(self) -> contextlib.AbstractContextManager[bool]:
        if not self._settings.use_store:
            return contextlib.nullcontext(True)
        limit_s = self._plan.search.time_limit_s
        patience = Deadline.starting_now(
            None if limit_s is None else limit_s + _OVERRUN_S, self._settings.total_time_limit_s
        )
        return store.lock(self._settings.cache_dir, self.docket.key, patience.left_s)

    def _attempt(self, has_lock: bool) -> Decision:
        if not has_lock:
            return self._skip("another process was still tuning it when the time limit ran out")
        if devices.is_capturing():
            return self._skip("a CUDA graph is being captured")
        start = time.monotonic()
        decision = self._tune()
        return replace(decision, tuning_seconds=round(time.monotonic() - start, 3))

    def _tune(self) -> Decision:
        arena, plan, settings = self._arena, self._plan, self._settings
        deadline = self._deadline()
        if not deadline.left_s:
            return self._skip(_out_of_time(deadline))
        if settings.use_store:
            plan = plan.warm_started(recall.precedents(arena.problem, arena.gpu, settings))
        for_search = deadline.reserving(self._runoff_s)

        torch.cuda.empty_cache()  # what this process has set aside, the worker cannot use
        with progress_bar(f"tuning {arena.problem}", len(plan.opening) + 1) as advance:
            screen = WorkerScreen(arena, settings, for_search, advance)
            with worker.shared.in_use():
                found = explore(plan, screen)
                screen.close()
            journal.count(timings=len(found.measured))
            self._was_hindered |= screen.was_hindered
            if screen.trouble or (found.cut_short and not found.leaders):
                return self._skip(screen.trouble or _out_of_time(deadline), found.failures)
            if not found.leaders and {f.kind for f in found.failures} == {"out_of_memory"}:
                return self._skip(OUT_OF_MEMORY, found.failures)
            decision = self._runoff(found, screen, deadline)
        torch.cuda.empty_cache()

        if decision.source == "skipped":
            return self._skip(decision.reason, decision.failures)
        if not found.cut_short:
            return decision
        # If timing alone used up its own limit, this is the search that was asked for.
        self._was_hindered |= deadline.setting == PER_PROCESS
        note = f"{deadline.setting} ended the search after {len(found.measured)} candidates"
        return replace(decision, reason=f"{decision.reason}; {note}")

    def _runoff(self, found: Findings, screen: WorkerScreen, deadline: Deadline) -> Decision:
        arena = self._arena
        try:
            with arena.real_tensors(), turn_on_gpu(arena, self._settings, deadline.left_s):
                bench = GpuBench(arena, screen.binary_of)
                rivals = list(arena.rivals)
                return decide(
                    self._plan, found, rivals, bench, lambda: deadline.left_s > self._runoff_s
                )
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return Decision.skipped(arena.problem, OUT_OF_MEMORY, tuple(found.failures))

    def _skip(self, reason: str, failures: Sequence[Failure] = ()) -> Decision:
        journal.warn_once(f"{self._arena.problem} is not tuned: {reason}")
        return Decision.skipped(self._arena.problem, reason, tuple(failures))


def release() -> None:
    """For when a graph needs no more tuning: gives back the worker's GPU memory and the cores."""
    pool.drop_unneeded()
    with spending():
        worker.shared.stop()


def _out_of_time(deadline: Deadline) -> str:
    return f"{deadline.setting} ran out before a candidate was timed; a later run tries again"
