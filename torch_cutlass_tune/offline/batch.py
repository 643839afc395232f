"""Tunes a list of tasks into the store, alone or divided among the ranks of a job.

No rank waits for another. Each first takes the tasks that nobody has claimed. It then collects the
others' results, and does for itself what is still missing, since its owner may be dead or ill. So
every rank ends with every decision, and as the first writer wins, with the same ones.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import torch

from .. import store
from ..config.job import Rank
from ..core.decision import Decision
from ..core.problem import Gpu
from ..core.settings import Settings
from ..lowering.arms import plain_misses
from ..system import devices
from ..system.files import digest
from ..tuning import decision_cache, ranks
from ..tuning.misses import MissError
from ..tuning.ranks import Outcome
from .tasks import Task

Status = Literal["tuned", "stored", "failed"]
"""``stored`` was there before, and with ``failed`` the store still lacks it."""


@dataclass(frozen=True)
class Result:
    task: str
    status: Status
    winner: str | None
    choice: str | None
    reason: str
    seconds: float
    rank: int


@dataclass(frozen=True)
class _Done:
    result: Result
    outcomes: list[Outcome]


def work_through(
    tasks: Sequence[Task], device: torch.device, gpu: Gpu, settings: Settings, rank: Rank
) -> Iterator[Result]:
    """One result for each task. Raises ``MissError`` if ``cutlass_tune_on_miss`` asks for it."""

    at_start = set(store.all_entries(settings.cache_dir))

    def key(stage: str, task: Task) -> str:
        return f"{stage}/{digest([gpu.name, gpu.sms, task.identity])}"

    def do(task: Task) -> Result:
        done = _do(task, device, settings, rank, at_start)
        if done.result.status != "failed":  # which may be this rank's own fault
            ranks.offer(key("done", task), msgspec.json.encode(done))
        return done.result

    def collected(task: Task) -> Result | None:
        text = ranks.peek(key("done", task))
        return _kept(msgspec.json.decode(text, type=_Done), settings) if text else None

    def attempts() -> Iterator[tuple[Task, Result]]:
        mine, theirs = str(rank.number).encode(), []
        for task in tasks:
            if ranks.offer(key("claim", task), mine) == mine:
                yield task, do(task)
            else:
                theirs.append(task)
        while theirs:
            results = {task: collected(task) for task in theirs}
            yield from ((task, result) for task, result in results.items() if result)
            if theirs := [task for task in theirs if results[task] is None]:
                task = theirs.pop(rank.number % len(theirs))  # idle ranks take different ones
                yield task, do(task)

    failed = []
    for task, result in attempts():
        if result.status == "failed" and rank.of > 1:
            failed.append((task, result))  # another rank may yet do it
        else:
            yield result
    yield from (collected(task) or result for task, result in failed)


def _do(
    task: Task, device: torch.device, settings: Settings, rank: Rank, at_start: set[store.Entry]
) -> _Done:
    start = time.monotonic()
    with decision_cache.watching() as settled:
        try:
            with plain_misses():
                decisions = task.hold(device)
        except MissError:
            raise
        except Exception as error:  # one task must not cost the others
            cause = "out of GPU memory" if devices.is_out_of_memory(error) else repr(error)
            decisions, settled = [], {}
        else:
            cause = "Inductor did not run it as a GEMM"
    outcomes = list(settled.values())
    unfinished = [outcome.entry.decision for outcome in outcomes if outcome.provisional]
    unfinished += [decision for decision in decisions if decision.source == "skipped"]
    seconds = round(time.monotonic() - start, 2)

    if unfinished or not decisions:
        reason = _why_unfinished(unfinished[0]) if unfinished else cause
        result = Result(task.name, "failed", None, None, reason, seconds, rank.number)
    else:
        first = decisions[0]
        status: Status = "stored" if all(o.entry in at_start for o in outcomes) else "tuned"
        result = Result(
            task.name, status, first.winner, first.choice, first.reason, seconds, rank.number
        )
    done = _Done(result, [outcome for outcome in outcomes if not outcome.provisional])
    return replace(done, result=_kept(done, settings))


def _why_unfinished(decision: Decision) -> str:
    passing = [failure for failure in decision.failures if failure.may_pass]
    if decision.source == "skipped" or not passing:
        return decision.reason
    return f"{passing[0].name}: {passing[0].kind}: {passing[0].detail}"


def _kept(done: _Done, settings: Settings) -> Result:
    if all(store.save(settings.cache_dir, outcome.entry) for outcome in done.outcomes):
        return done.result
    return replace(done.result, status="failed", reason=f"cannot write to {settings.cache_dir}")
