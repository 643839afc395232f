"""Tunes one GEMM: reuses a cached or shared decision, or else searches and saves the result."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from .. import store
from ..build import pool
from ..build.jobs import Urgency
from ..core.decision import Candidate, Decision, Failure
from ..core.levels import LEVELS
from ..core.settings import Settings
from ..kernels import source_of
from ..profiler import progress, worker
from ..profiler.bench import in_this_process, runoff_seconds
from ..profiler.screen import OUT_OF_MEMORY, Checked, WorkerScreen
from ..profiler.survey import SurveyScreen
from ..profiler.workload import Sampling, Workload
from ..search.explore import Findings, explore
from ..search.plan import SearchPlan
from ..search.runoff import decide
from ..search.verdict import without_graphs
from ..store import recall
from ..system import devices, journal
from ..system.deadline import PER_PROCESS, Deadline, spending
from . import recheck
from .decision_cache import DecisionCache, watching
from .misses import missed
from .recheck import Recheck

_OVERRUN_S = 10  # by which the holder of a lock may pass its limit, finishing what it had started


class Tuning:
    """One problem. Its builds start at once, and ``finish`` does the rest."""

    def __init__(
        self, workload: Workload, plan: SearchPlan, settings: Settings, checked: Checked
    ) -> None:
        self._was_hindered = False
        self._has_unfinished_rival = False
        self._compile_rivals: Callable[[], object] = lambda: None
        self._on_rivals_s = 0.0
        self._steps_done = 0
        self._workload = workload = replace(workload, sampling=Sampling.of(plan))
        self._checked = checked
        self._plan = plan
        self._settings = settings
        self._runoff_s = runoff_seconds(workload, LEVELS[plan.search.level])
        self.decision: Decision | None = None
        """The decision, once there is one."""
        with spending():
            self.cache = DecisionCache(workload, plan.search, settings)
            self._unfinished = self.cache.unfinished(plan.budget)
            self._recheck = recheck.due(workload.problem, workload.gpu, workload.rivals, settings)
            if self._recheck is not None:
                self._start(self._recheck.candidates)
                return
            self.decision = self.cache.known(besides=self._unfinished)
            if self.decision is None and (declined := self._declined()):
                self.decision = self._file(declined)
            if self.decision is None:
                self._start(plan.first_builds)

    def steps_left(self) -> int:
        """For the progress bar: one for each candidate not yet tried, and one for the runoff."""
        return 0 if self.decision else max(0, len(self._plan.opening) - self._steps_done) + 1

    def finish(self, compile_rivals: Callable[[], object] = lambda: None) -> Decision:
        if self.decision is None:
            self._compile_rivals = compile_rivals
            try:
                if self._recheck is None:
                    self.decision = self._searched()
                else:
                    with spending():
                        self.decision = self._rechecked(self._recheck)
            except BaseException:  # Ctrl-C, above all
                pool.interrupt()
                worker.shared.shut_down()
                raise
        self.cache.announce()
        return self.decision if self._settings.uses_graphs else without_graphs(self.decision)

    def _start(self, candidates: Sequence[Candidate]) -> None:
        if candidates:
            worker.shared.warm_up()
        for candidate in candidates:
            pool.build(source_of(candidate, self._workload.problem), self._settings, Urgency.LIKELY)

    def _prepare_rivals(self) -> None:
        """Compiles the rivals. A second call does nothing."""
        compile_rivals, self._compile_rivals = self._compile_rivals, lambda: None
        with watching() as lesser:  # a fusion's alternatives tune their own GEMMs
            compile_rivals()
        self._was_hindered |= any(outcome.provisional for outcome in lesser.values())
        self._has_unfinished_rival |= any(x.entry.decision.unfinished for x in lesser.values())

    def _searched(self) -> Decision:
        # With a bound the rivals can wait, unless the search might use up the total time limit.
        deadline = self._deadline()
        if deadline.left_s and (self._workload.bound is None or deadline.setting == PER_PROCESS):
            self._prepare_rivals()
        with contextlib.ExitStack() as held:
            with spending():
                has_lock = held.enter_context(self._lock())
            with spending():
                known = self.cache.known(besides=self._unfinished)
                return known or self._file(self._attempt(has_lock))

    def _rechecked(self, due: Recheck) -> Decision:
        """The stored decision, with those of its kernels that pass their check."""
        # The time limits are for searches. A limit of 0 must not cost a decision that is stored.
        deadline = Deadline.starting_now(LEVELS[0].slow_time_limit_s, None)
        screen = WorkerScreen(self._workload, self._settings, deadline, lambda: None, {})
        if due.candidates and not devices.is_capturing():
            torch.cuda.empty_cache()
        with worker.shared.in_use():
            passed, failures = screen.check(due.candidates)
            screen.close()
        lasting = [failure for failure in failures if not failure.may_pass]
        all_were_checked = len(passed) + len(lasting) == len(due.candidates)
        is_whole = all_were_checked and not due.cannot_build_winner
        entry = due.successor(passed, failures)
        if entry and (decision := self.cache.file_rechecked(entry, provisional=not is_whole)):
            return decision
        cause = f"{failures[0].kind}: {failures[0].detail}" if failures else screen.trouble
        lack = f"the stored winner did not pass its check ({cause or 'it took too long'})"
        workload = self._workload
        decision = self.cache.known() or self._file(
            missed(workload.problem, workload.gpu, self._settings, lack)
        )
        self.cache.provisional = True
        return decision

    def _file(self, decision: Decision) -> Decision:
        is_skipped = decision.source == "skipped"
        if is_skipped and self._unfinished and (stored := self.cache.known()):
            return stored
        is_hindered = self._was_hindered or any(failure.may_pass for failure in decision.failures)
        return self.cache.file(decision, provisional=is_hindered or is_skipped)

    def _declined(self) -> Decision | None:
        """What a miss leads to, unless it is tuning."""
        if self._settings.why_not_tuning:
            return missed(self._workload.problem, self._workload.gpu, self._settings)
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
        searches = 2 if self._workload.bound else 1  # its holder may tune the plain GEMM too
        patience = Deadline.starting_now(
            None if limit_s is None else searches * (limit_s + _OVERRUN_S),
            self._settings.total_time_limit_s,
        )
        return store.lock(self._settings.cache_dir, self.cache.key, patience.left_s)

    def _attempt(self, has_lock: bool) -> Decision:
        if not has_lock:
            return self._skip("another process was still tuning it when the wait for it ran out")
        if devices.is_capturing():
            return self._skip("a CUDA graph is being captured")
        start = time.monotonic() - (self._unfinished.tuning_seconds if self._unfinished else 0)
        decision = self._tune()
        seconds = time.monotonic() - start - self._on_rivals_s
        return replace(decision, tuning_seconds=round(seconds, 3))

    def _tune(self) -> Decision:
        workload, plan, settings = self._workload, self._plan, self._settings
        deadline = self._deadline()
        if not deadline.left_s:
            return self._skip(_out_of_time(deadline))
        if settings.use_store:
            plan = plan.warm_started(recall.precedents(workload.problem, workload.gpu, settings))
        for_search = deadline.reserving(self._runoff_s)

        torch.cuda.empty_cache()  # what this process has set aside, the worker cannot use
        limit_us = workload.least_us if settings.search.may_stop_short else 0.0
        with progress.bar(self.steps_left):
            kind = SurveyScreen if plan.is_survey else WorkerScreen
            screen = kind(workload, settings, for_search, self._advance, self._checked)
            with worker.shared.in_use():
                found = explore(plan, screen, self._unfinished, limit_us)
                screen.close()
            timed = len(found.measured) - len(self._unfinished.measured if self._unfinished else ())
            journal.count(timings=timed)
            self._was_hindered |= screen.was_hindered
            if screen.trouble or (found.cut_short and not (timed and found.leaders)):
                return self._skip(screen.trouble or _out_of_time(deadline), found.failures)
            if not found.leaders and {f.kind for f in found.failures} == {"out_of_memory"}:
                return self._skip(OUT_OF_MEMORY, found.failures)
            decision = self._runoff(found, screen, deadline)
        torch.cuda.empty_cache()

        if decision.source == "skipped":
            return self._skip(decision.reason, decision.failures)
        if not found.cut_short:
            return replace(decision, unfinished=self._has_unfinished_rival)
        note = f"{deadline.setting} ended the search after {len(found.measured)} candidates"
        return replace(decision, reason=f"{decision.reason}; {note}", unfinished=True)

    def _advance(self) -> None:
        self._steps_done += 1
        progress.advance(f"tuning {self._workload.problem}")

    def _runoff(self, found: Findings, screen: WorkerScreen, deadline: Deadline) -> Decision:
        """Against any bound first. The other rivals are needed only if we do not beat that."""
        workload, rivals = self._workload, dict(self._workload.rivals)
        if workload.bound:
            alone = replace(workload, rivals={workload.bound: rivals.pop(workload.bound)})
            decision = self._race(replace(alone, sequel=None), found, screen, deadline)
            if without_graphs(decision).winner == "cutlass" or not found.leaders:
                return decision
            start = time.monotonic()
            self._prepare_rivals()
            self._on_rivals_s = time.monotonic() - start
            deadline = replace(deadline, end=deadline.end + self._on_rivals_s)
        return self._race(replace(workload, rivals=rivals), found, screen, deadline)

    def _race(
        self, workload: Workload, found: Findings, screen: WorkerScreen, deadline: Deadline
    ) -> Decision:
        settings = self._settings
        try:
            with in_this_process(workload, settings, screen.binary_of, deadline.left_s) as bench:
                rivals = list(workload.rivals)
                decision = decide(
                    self._plan, found, rivals, bench, lambda: deadline.left_s > self._runoff_s
                )
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return Decision.skipped(workload.problem, OUT_OF_MEMORY, tuple(found.failures))
        if bench.includes_host:
            self._was_hindered = True
            journal.warn_once(
                "decisions are not stored, because launches could not be queued ahead of the GPU: "
                "CUDA_LAUNCH_BLOCKING, a debugger or a very busy process can cause that"
            )
        return decision

    def _skip(self, reason: str, failures: Sequence[Failure] = ()) -> Decision:
        if self._unfinished is None:  # which would be served in its place
            journal.warn_once(f"{self._workload.problem} is not tuned: {reason}")
        return Decision.skipped(self._workload.problem, reason, tuple(failures))


def _out_of_time(deadline: Deadline) -> str:
    return f"{deadline.setting} ran out before a candidate was timed; a later run tries again"
