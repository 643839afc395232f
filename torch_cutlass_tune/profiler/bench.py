"""The ``Bench`` of a real contest: runs candidates and rivals on the same operands."""

from __future__ import annotations

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import devices, journal
from ..build.pool import wait_for
from ..build.source import Binary, BuildError, RejectedError
from ..decision import Candidate, Failure, FailureKind
from ..kernels import FAMILIES
from ..kernels.family import Launcher, LaunchError
from ..problem import ELEMENT_BYTES, Gpu, Problem
from ..search.contest import Contestant, Rival
from .check import mismatch
from .operands import OperandSet, View, make_sets, sets_to_rotate
from .timer import Timer, launches_per_sample

_SCREEN_SAMPLE_US, _SCREEN_ROUNDS = 1000, 3
_FINAL_SAMPLE_US, _FINAL_ROUNDS = 3000, 11
_FAILURE_KINDS: dict[type, FailureKind] = {BuildError: "build", RejectedError: "rejected"}

Bind = Callable[[OperandSet], Callable[[], object]]


@dataclass(frozen=True)
class RivalRunner:
    """How to run one of stock Inductor's choices."""

    views: tuple[View, ...]
    bind: Bind


@dataclass(frozen=True)
class Arena:
    """One problem on one device: where its operands lie, and who else can run it."""

    problem: Problem
    gpu: Gpu
    device: torch.device
    operands: Mapping[str, View]
    """``a``, ``b`` and, if there is one, ``bias``."""
    rivals: Mapping[Rival, RivalRunner]

    def make_sets(self, count: int) -> list[OperandSet]:
        theirs = (view for runner in self.rivals.values() for view in runner.views)
        return make_sets(self.problem, (*self.operands.values(), *theirs), self.device, count)

    @contextlib.contextmanager
    def real_tensors(self) -> Iterator[None]:
        """Step outside whatever tracing, autograd and autocast the compile runs under."""
        with (
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield


class GpuBench:
    def __init__(
        self, arena: Arena, binaries: Mapping[str, Future[Binary]], advance: Callable[[], None]
    ) -> None:
        self.failures: list[Failure] = []
        self._arena = arena
        self._binaries = binaries
        self._advance = advance
        self._launchers: dict[Candidate, Launcher] = {}

        problem = arena.problem
        outputs = problem.batch * problem.m * problem.n
        inputs = sum(view.distinct_elements for view in arena.operands.values())
        self._flops = 2 * outputs * problem.k
        self._bytes = (inputs + outputs) * ELEMENT_BYTES[problem.dtype]
        self._sets = arena.make_sets(sets_to_rotate(self._bytes, arena.gpu.l2_bytes))

    def screen(self, contestants: Sequence[Contestant]) -> dict[Contestant, float]:
        timer = self._timer(_SCREEN_SAMPLE_US)
        samples = {}
        for contestant in contestants:
            with self._recording_failure(contestant):
                samples[contestant] = timer.capture(self._bind(contestant), spaced=False)
            self._advance()
        journal.count(timings=sum(isinstance(c, Candidate) for c in samples))
        return timer.compare(samples, _SCREEN_ROUNDS)

    def is_correct(self, candidate: Candidate) -> bool:
        operands = self._sets[0]
        operands.out.fill_(math.nan)  # an element that is never written cannot pass
        self._bind(candidate)(operands)()
        tensors = {role: operands.tensor(view) for role, view in self._arena.operands.items()}
        fault = mismatch(
            self._arena.problem, tensors["a"], tensors["b"], tensors.get("bias"), operands.out
        )
        if fault is not None:
            self.failures.append(Failure(str(candidate), "wrong_result", fault))
            journal.warn_once(f"{candidate} is not used for {self._arena.problem}: {fault}")
        return fault is None

    def final(self, contestants: Sequence[Contestant]) -> dict[Contestant, tuple[float, float]]:
        timer = self._timer(_FINAL_SAMPLE_US)
        samples: dict[tuple[Contestant, bool], Any] = {}
        for contestant in contestants:
            with self._recording_failure(contestant):
                bind = self._bind(contestant)
                samples |= {(contestant, s): timer.capture(bind, spaced=s) for s in (False, True)}
        times = timer.compare(samples, _FINAL_ROUNDS)
        return {c: (times[c, False], times[c, True]) for c in contestants if (c, True) in times}

    def _timer(self, sample_us: float) -> Timer[OperandSet]:
        launches = launches_per_sample(sample_us, self._flops, self._bytes, len(self._sets))
        return Timer(self._sets, launches, self._arena.device)

    def _bind(self, contestant: Contestant) -> Bind:
        if isinstance(contestant, Rival):
            return self._arena.rivals[contestant].bind
        if contestant not in self._launchers:
            self._launchers[contestant] = FAMILIES[contestant.family].load(
                contestant,
                self._arena.problem,
                wait_for(self._binaries[contestant.kernel]),
                self._sets[0].out.get_device(),
            )
        return functools.partial(self._bind_ours, self._launchers[contestant])

    def _bind_ours(self, launcher: Launcher, operands: OperandSet) -> Callable[[], object]:
        at = {role: operands.tensor(view).data_ptr() for role, view in self._arena.operands.items()}
        launch = launcher.bind(at["a"], at["b"], at.get("bias", 0), operands.out.data_ptr())
        if launch is None:
            raise LaunchError("the operands are not aligned")
        return functools.partial(launch, devices.current_stream(operands.out.get_device()))

    @contextlib.contextmanager
    def _recording_failure(self, contestant: Contestant) -> Iterator[None]:
        # Some Triton templates always fail on a given card, each with an exception of its own.
        expected = Exception if isinstance(contestant, Rival) else (BuildError, LaunchError)
        try:
            yield
        except expected as error:
            if devices.is_out_of_memory(error):
                raise  # a contest that someone could not enter for that reason proves nothing
            # Triton's launcher keeps its exception in a cycle, and with it our operands and graphs.
            traceback.clear_frames(error.__traceback__)
            detail = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            kind = _FAILURE_KINDS.get(type(error), "launch")
            self.failures.append(Failure(str(contestant), kind, detail))
