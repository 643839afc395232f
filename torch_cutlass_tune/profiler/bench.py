"""The ``Bench`` of a real runoff: rivals and vetted candidates, in the compiling process."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from .. import devices, runtime
from ..build.source import Binary, BuildError
from ..decision import Candidate, Failure
from ..kernels.family import LaunchError
from ..levels import Level
from ..search.runoff import RIVALS_PER_BACKEND, Contestant, Rival, Samples
from .arena import SCREEN_ROUNDS, SCREEN_SAMPLE_US, Arena, Bind
from .failures import failure_of
from .operands import OperandSet
from .timer import Timer

_FINAL_SAMPLE_US = 3000
_SET_UP_S, _CAPTURE_S = 0.2, 0.01


def runoff_seconds(arena: Arena, level: Level) -> float:
    """About how long the screening of the rivals and one pass take."""
    sample_s = arena.launches(_FINAL_SAMPLE_US, arena.rotation) * arena.guess_us / 1e6
    finalists = level.finalists + min(len(arena.rivals), 2 * RIVALS_PER_BACKEND)
    graphs = len(arena.rivals) + 2 * finalists
    samples = len(arena.rivals) * SCREEN_ROUNDS + 2 * finalists * level.rounds
    return _SET_UP_S + graphs * (_CAPTURE_S + sample_s) + samples * sample_s


class GpuBench:
    def __init__(self, arena: Arena, binary_of: Callable[[Candidate], Binary]) -> None:
        self._arena = arena
        self._binary_of = binary_of
        self._sets = arena.make_sets(arena.rotation)

    def screen(
        self, contestants: Sequence[Contestant], rounds: int = SCREEN_ROUNDS
    ) -> dict[Contestant, float | Failure]:
        timer = self._arena.timer(self._sets, SCREEN_SAMPLE_US)
        samples, failures = self._capture(timer, contestants, (False,))
        times = timer.compare(samples, rounds)
        return {c: failures.get(c) or times[c, False] for c in contestants}

    def final(
        self, contestants: Sequence[Contestant], rounds: int
    ) -> dict[Contestant, Samples | Failure]:
        timer = self._arena.timer(self._sets, _FINAL_SAMPLE_US)
        samples, failures = self._capture(timer, contestants, (False, True))
        times = timer.race(samples, rounds)
        return {c: failures.get(c) or Samples(times[c, False], times[c, True]) for c in contestants}

    def host(self, contestants: Sequence[Contestant]) -> dict[Contestant, float]:
        timer = self._arena.timer(self._sets, SCREEN_SAMPLE_US)
        return timer.host({c: self._as_generated(c) for c in contestants})

    def _as_generated(self, contestant: Contestant) -> Bind:
        """Our kernels are called as generated code calls them, lookups included."""
        arena = self._arena
        if isinstance(contestant, Rival):
            return arena.rivals[contestant].bind
        gemm = runtime.runner_of(arena.problem)(runtime.spec_of(arena.problem, contestant))

        def bind(operands: OperandSet) -> Callable[[], object]:
            *others, last = operands.outputs
            inputs = map(operands.tensor, arena.operands.values())
            return functools.partial(gemm, *inputs, *others, out=last)

        return bind

    def _capture(
        self, timer: Timer[OperandSet], contestants: Sequence[Contestant], ways: Sequence[bool]
    ) -> tuple[dict[tuple[Contestant, bool], Any], dict[Contestant, Failure]]:
        samples: dict[tuple[Contestant, bool], Any] = {}
        failures = {}
        for contestant in contestants:
            # Some Triton templates always fail on a given card, each with an exception of its own.
            expected = Exception if isinstance(contestant, Rival) else (BuildError, LaunchError)
            try:
                if isinstance(contestant, Rival):
                    bind = self._arena.rivals[contestant].bind
                else:
                    bind = self._arena.load(contestant, self._binary_of(contestant))
                samples |= {(contestant, way): timer.capture(bind, spaced=way) for way in ways}
            except expected as error:
                if devices.is_out_of_memory(error):
                    raise  # a runoff that someone could not enter for that reason proves nothing
                # Triton's launcher keeps its exception in a cycle, and with it our operands.
                traceback.clear_frames(error.__traceback__)
                failures[contestant] = failure_of(contestant, error, "launch")
        return samples, failures
