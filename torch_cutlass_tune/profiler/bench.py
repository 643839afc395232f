"""The ``Bench`` of a real runoff: rivals and vetted candidates, in the compiling process."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..build.source import Binary, BuildError
from ..core.decision import Candidate, Failure
from ..core.levels import Level
from ..core.settings import Settings
from ..kernels import tiling_of
from ..kernels.family import LaunchError
from ..runtime.gemm import Gemm
from ..runtime.table import Table
from ..search.runoff import RIVALS_PER_BACKEND, Contestant, Rival, Samples
from ..system import devices
from .failures import failure_of
from .operands import OperandSet
from .queue_timer import MAX_LAUNCHES, QueueTimer
from .screen import turn_on_gpu
from .timer import Timer
from .workload import SCREEN_ROUNDS, Bind, Workload

_SET_UP_S, _PREPARE_S = 0.2, 0.01
_HOST_ROUNDS = 15
_HOST_US = 25  # to queue one launch


def runoff_seconds(workload: Workload, level: Level) -> float:
    """About how long the screening of the rivals and one pass take."""
    launches = min(workload.launches(workload.sampling.final_us, workload.rotation), MAX_LAUNCHES)
    sample_s = launches * max(workload.guess_us, _HOST_US) / 1e6
    finalists = level.finalists + min(len(workload.rivals), 2 * RIVALS_PER_BACKEND)
    prepared = len(workload.rivals) + 2 * finalists
    samples = len(workload.rivals) * SCREEN_ROUNDS + 2 * finalists * level.rounds
    return _SET_UP_S + prepared * (_PREPARE_S + sample_s) + samples * sample_s


@contextlib.contextmanager
def in_this_process(
    workload: Workload,
    settings: Settings,
    binary_of: Callable[[Candidate], Binary],
    patience_s: float,
) -> Iterator[GpuBench]:
    with workload.real_tensors(), turn_on_gpu(workload, settings, patience_s):
        yield GpuBench(workload, binary_of, QueueTimer)


class GpuBench:
    def __init__(
        self,
        workload: Workload,
        binary_of: Callable[[Candidate], Binary],
        timer: type[Timer[Any]],
    ) -> None:
        self._workload = workload
        self._binary_of = binary_of
        self._samples: dict[tuple[Timer[OperandSet], Contestant], dict[bool, Any]] = {}
        sets = workload.make_sets(workload.rotation)
        self._rough, self._fine = (
            timer(sets, workload.launches(sample_us, len(sets)), workload.device)
            for sample_us in (workload.sampling.screen_us, workload.sampling.final_us)
        )

    @property
    def includes_host(self) -> bool:
        """Whether the GPU had to wait for the host, so that the times hold only for this run."""
        return self._rough.includes_host or self._fine.includes_host

    def screen(
        self, contestants: Sequence[Contestant], rounds: int = SCREEN_ROUNDS
    ) -> dict[Contestant, float | Failure]:
        samples, failures = self._prepare(self._rough, contestants, (False,))
        times = self._rough.compare(samples, rounds)
        return {c: failures.get(c) or times[c, False] for c in contestants}

    def final(
        self, contestants: Sequence[Contestant], rounds: int
    ) -> dict[Contestant, Samples | Failure]:
        samples, failures = self._prepare(self._fine, contestants, (False, True))
        times = self._fine.race(samples, rounds)
        gap_us = self._fine.launch_gap_us()

        def as_in_a_graph(contestant: Contestant, spaced: bool) -> list[float]:
            gaps_us = gap_us * self._gaps(contestant, spaced)
            return [max(time - gaps_us, time / 10) for time in times[contestant, spaced]]

        return {
            c: failures.get(c) or Samples(as_in_a_graph(c, False), as_in_a_graph(c, True))
            for c in contestants
        }

    def host(self, contestants: Sequence[Contestant]) -> dict[Contestant, float]:
        binds = {c: self._as_generated(c) for c in contestants}
        return self._fine.host(binds, _HOST_ROUNDS)

    def _gaps(self, contestant: Contestant, spaced: bool) -> int:
        """How many launch gaps a stream adds to one call, compared with a CUDA graph.

        After the spacer, a dependent launch starts about one gap early in a stream, and not in a
        graph. That cancels the spacer's own gap. If the next kernel is ours, it starts one gap
        early after a candidate, and not after a rival's last kernel.
        """
        workload = self._workload
        if isinstance(contestant, Rival):
            is_dependent = contestant.backend == "cutlass"
            ordinary = workload.rivals[contestant].ordinary_launches()
        else:
            is_dependent = tiling_of(contestant).dependent_launch
            ordinary = workload.sequel.ordinary_launches() if workload.sequel else 0
            ordinary += (not is_dependent) + (spaced and workload.precedes_ours)
        return ordinary + (spaced and not is_dependent)

    def _bind_of(self, contestant: Contestant) -> Bind:
        if isinstance(contestant, Rival):
            return self._workload.rivals[contestant].bind
        return self._workload.load(contestant, self._binary_of(contestant))

    def _as_generated(self, contestant: Contestant) -> Bind:
        """Our kernels are called as generated code calls them, lookups included."""
        workload = self._workload
        if isinstance(contestant, Rival):
            return workload.rivals[contestant].bind
        gemm = Gemm(Table.static(workload.problem, contestant).text)

        def bind(operands: OperandSet) -> Callable[[], object]:
            *others, last = operands.outputs
            inputs = map(operands.tensor, workload.operands)
            return functools.partial(gemm, *inputs, *others, out=last)

        return bind

    def _prepare(
        self, timer: Timer[OperandSet], contestants: Sequence[Contestant], ways: Sequence[bool]
    ) -> tuple[dict[tuple[Contestant, bool], Any], dict[Contestant, Failure]]:
        samples: dict[tuple[Contestant, bool], Any] = {}
        failures = {}
        for contestant in contestants:
            # Some Triton templates always fail on a given card, each with an exception of its own.
            expected = Exception if isinstance(contestant, Rival) else (BuildError, LaunchError)
            try:
                if (timer, contestant) not in self._samples:
                    bind = functools.cache(self._bind_of(contestant))  # once for both ways
                    self._samples[timer, contestant] = {
                        x: timer.prepare(bind, spaced=x) for x in ways
                    }
                samples |= {(contestant, x): self._samples[timer, contestant][x] for x in ways}
            except expected as error:
                if devices.is_out_of_memory(error):
                    raise  # a runoff that someone could not enter for that reason proves nothing
                # Triton's launcher keeps its exception in a cycle, and with it our operands.
                traceback.clear_frames(error.__traceback__)
                failures[contestant] = failure_of(contestant, error, "launch")
        return samples, failures
