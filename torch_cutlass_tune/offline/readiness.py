"""Predicts what level 0 will do with a stored decision on this machine. Needs no GPU."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import replace

from ..build import pool
from ..core.problem import REFERENCE_GPUS, Gpu
from ..core.settings import Search, Settings
from ..kernels import source_of
from ..store import Entry, bundle, recall


class Readiness(enum.Enum):
    READY = enum.auto()
    NEEDS_BUILD = enum.auto()
    """Its winner is built with this machine's compiler, and checked, at first use."""
    NO_COMPILER = enum.auto()
    NOT_OFFERED = enum.auto()
    """Its winner is another release's kernel, which this release does not have."""

    @property
    def is_served(self) -> bool:
        return self in (Readiness.READY, Readiness.NEEDS_BUILD)


def of(entry: Entry, gpus: Collection[Gpu], settings: Settings) -> Readiness:
    """``gpus`` are this machine's. Without the decision's model, a typical one stands in."""
    decision = entry.decision
    winner = next((m.candidate for m in decision.measured if str(m) == decision.choice), None)
    if winner is None:  # a stock choice, or an alternative to a fused kernel
        return Readiness.READY
    try:
        source = source_of(winner, decision.problem)
    except (KeyError, ValueError):  # no such family, or no such kernel
        return Readiness.NOT_OFFERED

    if bundle.is_current(entry):
        if recall.can_be_had(source, entry, settings):
            return Readiness.READY
    else:
        gpu = _gpu_for(entry, source.arch, gpus)
        if gpu and not recall.is_offered(winner, decision.problem, gpu, Search()):
            return Readiness.NOT_OFFERED
    has_compiler = not isinstance(pool.toolchain_for(source.compiler, source.arch), str)
    return Readiness.NEEDS_BUILD if has_compiler else Readiness.NO_COMPILER


def _gpu_for(entry: Entry, arch: str, gpus: Collection[Gpu]) -> Gpu | None:
    gpu = next((gpu for gpu in gpus if gpu.name == entry.key.gpu), REFERENCE_GPUS.get(arch))
    return gpu and replace(gpu, sms=entry.key.sms)
