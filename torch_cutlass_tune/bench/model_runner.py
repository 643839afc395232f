"""Compiles one model once per arm, with Inductor's own CUDA graphs, and times the arms in turns."""

from __future__ import annotations

import copy
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..core.decision import Decision
from ..lowering.arms import nothing_tuned_yet, plain_misses
from ..search.drift import without_drift
from ..system import journal
from .models import NEW_TOKENS, Model
from .runner import BF16, QUACK, options_of, relative_error

_WARM_UP_STEPS = 3  # CUDA graphs are recorded in the second
_ROUNDS, _SAMPLE_S = 15, 0.05

Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Profiled:
    calls: int
    total_us: float


@dataclass(frozen=True)
class ModelArm:
    time_ms: float
    error: float
    """The norm of the difference from eager float32, over the norm of that."""
    compile_seconds: float
    tuning_seconds: float
    """Our share of ``compile_seconds``."""
    builds: int
    """Of our kernels. Those that the cache held already cost ``compile_seconds`` nothing."""
    decisions: list[Decision]
    kernels: dict[str, Profiled]
    """Of one more step, if it was profiled: by name, with the most time first."""


@dataclass(frozen=True)
class ModelResult:
    model: Model
    arms: dict[str, ModelArm]

    def speedup(self, arm: str) -> float | None:
        """Ours over the fastest other arm that ran, and stock max-autotune over the default."""
        others = {"ours": ("default", "max-autotune", BF16), "max-autotune": ("default",)}
        stock = others.get(arm, ())
        times = [self.arms[name].time_ms for name in stock if name in self.arms]
        return min(times) / self.arms[arm].time_ms if times else None

    def tokens_per_second(self, arm: str) -> float | None:
        if self.model.work != "generate":
            return None
        return self.model.shape[0] * NEW_TOKENS * 1000 / self.arms[arm].time_ms


def run_model(
    model: Model,
    arms: Sequence[str],
    device: torch.device,
    backends: str | None = None,
    *,
    profiles: bool = False,
    gemm_only: bool = False,
) -> ModelResult:
    module, x = model.build(device)
    narrow = model.quantise(module) if model.quantised else module
    arms = [arm for arm in arms if arm != QUACK and (arm != BF16 or model.quantised)]
    wide = x.float() if x.is_floating_point() else x
    expected = model.step(copy.deepcopy(module).float(), wide, None)()

    torch.compiler.reset()
    steps, facts = {}, {}
    for arm in sorted(arms, key=lambda arm: arm != "ours"):  # the first pays for the imports
        options = options_of(arm, backends, gemm_only=gemm_only) | {"triton.cudagraphs": True}
        own = module if arm == BF16 else narrow
        if model.work == "generate":  # which keeps one compiled call with the module
            own = copy.deepcopy(own)
        steps[arm] = model.step(own, x, options)
        listed, before = len(journal.decisions()), journal.stats()
        with nothing_tuned_yet(), plain_misses():
            start = time.perf_counter()
            steps[arm]()
            seconds = time.perf_counter() - start
            for _ in range(_WARM_UP_STEPS):
                steps[arm]()
            error = relative_error(steps[arm]().float(), expected)
        after = journal.stats()
        tuned, builds = after.tuning_seconds - before.tuning_seconds, after.builds - before.builds
        facts[arm] = (error, seconds, tuned, builds, journal.decisions()[listed:])

    times = _compare(steps, device)
    # Last, and only if asked for: the profiler can slow this process's launches for good.
    kernels = {arm: profile(steps[arm], device) if profiles else {} for arm in arms}
    return ModelResult(
        model, {arm: ModelArm(times[arm], *facts[arm], kernels[arm]) for arm in arms}
    )


def profile(step: Step, device: torch.device) -> dict[str, Profiled]:
    kind = device.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as run:
        step()
        torch.get_device_module(device).synchronize()
    times = defaultdict(list)
    for event in run.events():
        if event.device_type.name == kind:
            times[event.name].append(event.time_range.elapsed_us())
    names = sorted(times, key=lambda name: -sum(times[name]))
    return {name: Profiled(len(times[name]), sum(times[name])) for name in names}


def _compare(steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Median milliseconds of wall clock for a step, the host's work included."""

    def seconds(step: Step, count: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    counts = {arm: max(1, round(_SAMPLE_S / seconds(step, 1))) for arm, step in steps.items()}
    order, shuffle = list(steps), random.Random(0).shuffle
    samples: dict[str, list[float]] = {arm: [] for arm in steps}
    for _ in range(_ROUNDS):
        shuffle(order)
        for arm in order:
            samples[arm].append(1000 * seconds(steps[arm], counts[arm]))
    return {arm: statistics.median(times) for arm, times in without_drift(samples).items()}
