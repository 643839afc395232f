"""Runs in the worker: a candidate's first launches, the check of its output, and its rough time.

The functions here are what the compiling process calls, through ``worker.call``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..build.source import Binary
from ..core.decision import Candidate, Failure
from ..system import devices
from . import check
from .failures import failure_of
from .graph_timer import GraphTimer
from .guards import GuardedOutputs
from .operands import OperandSet, make_inputs
from .workload import SCREEN_ROUNDS, Workload

_current: list[_Stage] = []


def set_up(workload: Workload, card: str) -> Failure | None:
    _current.clear()
    try:
        device = devices.claim(card)
    except RuntimeError as error:
        return failure_of("a second CUDA context was refused", error, "launch")
    try:
        _current.append(_Stage(replace(workload, device=device)))
    except RuntimeError as error:
        return failure_of("the worker could not make the operands", error, "crash")
    return None


def vet(candidate: Candidate, binary: Binary) -> Failure | None:
    try:
        return _current[0].vet(candidate, binary)
    except Exception as error:
        return failure_of(candidate, error, "crash")


def time(candidates: Sequence[Candidate]) -> dict[Candidate, float]:
    return _current[0].time(candidates)


def clear() -> None:
    _current.clear()
    torch.cuda.empty_cache()


class _Stage:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        inputs = make_inputs(
            workload.problem, workload.operands, workload.device, workload.rotation
        )
        self._outputs = GuardedOutputs(workload.problem, workload.device, len(inputs))
        self._sets = list(map(OperandSet, inputs, self._outputs.tensors))
        check.prepare(workload.problem, [inputs[0][view.buffer] for view in workload.operands])
        launches = workload.launches(workload.sampling.screen_us, len(self._sets))
        self._timer = GraphTimer(self._sets, launches, workload.device)
        self._inputs = list(map(self._sets[0].tensor, workload.operands))
        self._samples: dict[Candidate, Any] = {}
        self._checksums = self._sum_inputs()
        self._known_good: list[torch.Tensor] = []
        check.rehearse(workload.problem, self._inputs)

    def vet(self, candidate: Candidate, binary: Binary) -> Failure | None:
        """Checks one launch alone, and then many from a graph, as they overlap in a model."""
        bind = self._workload.load(candidate, binary)
        self._outputs.poison()
        bind(self._sets[0])()
        if failure := self._inspect(candidate):
            return failure
        self._samples[candidate] = self._timer.prepare(bind, spaced=False)
        self._outputs.poison()
        self._timer.replay(self._samples[candidate])
        return self._inspect(candidate)

    def time(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        return self._timer.compare({c: self._samples[c] for c in candidates}, SCREEN_ROUNDS)

    def _inspect(self, candidate: Candidate) -> Failure | None:
        if fault := self._outputs.trespass():
            return Failure(str(candidate), "out_of_bounds", fault)
        if self._sum_inputs() != self._checksums:
            return Failure(str(candidate), "out_of_bounds", "it wrote into its inputs")
        # Most kernels add in the same order, and a comparison costs far less than the reference.
        outputs = self._sets[0].outputs
        if self._known_good and all(map(torch.equal, outputs, self._known_good)):
            return None
        if fault := check.mismatch(self._workload.problem, self._inputs, outputs):
            return Failure(str(candidate), "wrong_result", fault)
        if not self._known_good:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._known_good = [out.clone() for out in outputs]
        return None

    def _sum_inputs(self) -> list[int]:
        return [int(buffer.view(torch.int64).sum()) for buffer in self._sets[0].buffers.values()]
