"""Starts the processes that searches use ahead of time, and lets them go afterwards."""

from __future__ import annotations

import functools

from ..build import pool
from ..build.source import Source
from ..core.problem import Gpu, Problem
from ..core.settings import Search, Settings
from ..kernels import source_of
from ..profiler import worker
from ..search import generator
from ..system.deadline import spending
from .misses import may_search

_TYPICAL = Problem.linear(4096, 4096, 4096)


def warm_up(gpu: Gpu, settings: Settings) -> None:
    """For when a search is likely. It does not wait, and takes no GPU memory."""
    search = settings.search
    if not may_search(settings) or search.cap == 0 or generator.gpu_refusal(gpu, search):
        return
    with spending():
        worker.shared.warm_up()
        for source in _typical_sources(gpu, search):
            pool.warm_up(source)


@functools.cache
def _typical_sources(gpu: Gpu, search: Search) -> frozenset[Source]:
    """Cached, since every graph that is traced asks for them."""
    candidates = generator.rank(_TYPICAL, gpu, search)[: search.cap]
    return frozenset(source_of(candidate, _TYPICAL) for candidate in candidates)


def release() -> None:
    """For when a graph needs no more tuning: gives back the worker's GPU memory and the cores."""
    pool.drop_unneeded()
    with spending():
        worker.shared.stop()
