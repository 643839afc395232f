"""Starts the processes that searches use ahead of time, and lets them go afterwards."""

from __future__ import annotations

from ..build import pool
from ..core.problem import Gpu, Problem
from ..core.settings import Settings
from ..kernels import source_of
from ..profiler import worker
from ..search import generator
from ..system.deadline import Deadline, spending

_TYPICAL = Problem.linear(4096, 4096, 4096)


def warm_up(gpu: Gpu, settings: Settings) -> None:
    """For when a search is likely. It does not wait, and takes no GPU memory."""
    search = settings.search
    if settings.why_not_tuning or search.cap == 0 or generator.gpu_refusal(gpu, search):
        return
    if not Deadline.starting_now(search.time_limit_s, settings.total_time_limit_s).left_s:
        return
    with spending():
        worker.shared.warm_up()
        for candidate in generator.rank(_TYPICAL, gpu, search)[: search.cap]:
            pool.warm_up(source_of(candidate, _TYPICAL))


def release() -> None:
    """For when a graph needs no more tuning: gives back the worker's GPU memory and the cores."""
    pool.drop_unneeded()
    with spending():
        worker.shared.stop()
