"""Compiles one case once per arm, and times the arms against each other."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..core.decision import Decision
from ..core.problem import Gpu
from ..lowering.arms import max_autotune_options, plain_misses
from ..lowering.backends import DEFAULT_LIST
from ..offline.workloads import OPS, Case
from ..profiler.graph_timer import GraphTimer
from ..profiler.operands import sets_to_rotate
from ..profiler.timer import launches_per_sample
from ..system import journal
from . import quack

_SAMPLE_US, ROUNDS, _CHOOSING_ROUNDS = 5000, 31, 5
_SLOW = 4  # times that, an arm's sample may take

BF16 = "bf16"
"""The arm that runs a quantised weight's values in bfloat16, under plain ``torch.compile``."""

QUACK = "quack"

Inputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class ArmResult:
    time_us: float
    spaced_time_us: float
    """With a small ordinary kernel after each call, whose time is included."""
    error: float
    """The norm of the difference from float64, over the norm of the float64 result."""
    compile_seconds: float
    tuning_seconds: float
    """Our share of ``compile_seconds``."""
    decisions: list[Decision]


@dataclass(frozen=True)
class CaseResult:
    case: Case
    arms: dict[str, ArmResult]

    def speedup(self, arm: str, *, spaced: bool = False, over: str = "default") -> float | None:
        """If both ran."""
        if arm not in self.arms or over not in self.arms:
            return None
        base, other = self.arms[over], self.arms[arm]
        return (
            base.spaced_time_us / other.spaced_time_us if spaced else base.time_us / other.time_us
        )


def options_of(arm: str, backends: str | None, *, gemm_only: bool = False) -> dict[str, Any]:
    """``backends`` and ``gemm_only`` change our arm alone."""
    options = max_autotune_options()
    if arm in ("default", BF16) or (arm == "ours" and gemm_only):
        options = dict.fromkeys(options, False)  # the environment may have turned them on
        options["max_autotune_gemm"] = arm == "ours"
    if arm == "max-autotune":
        options["max_autotune_gemm_backends"] = DEFAULT_LIST
    elif arm == "ours" and backends is not None:
        options["max_autotune_gemm_backends"] = backends
    return {**options, "cutlass_tune_enabled": arm == "ours"}


def rotating_inputs(
    case: Case, gpu: Gpu, device: torch.device
) -> tuple[list[Inputs], GraphTimer[Inputs]]:
    op = OPS[case.op]
    generator = torch.Generator(device).manual_seed(0)
    random = functools.partial(torch.randn, generator=generator, device=device)
    sets = [op.inputs(case, random)]
    bytes_moved = sum(tensor.nbytes for tensor in sets[0]) + 2 * op.function(*sets[0]).numel()
    sets += [op.inputs(case, random) for _ in range(sets_to_rotate(bytes_moved, gpu.l2_bytes) - 1)]
    launches = launches_per_sample(_SAMPLE_US, case.flops, bytes_moved, len(sets))
    return sets, GraphTimer(sets, launches, device)


@torch.no_grad()
def run_case(
    case: Case,
    arms: Sequence[str],
    gpu: Gpu,
    device: torch.device,
    backends: str | None = None,
    *,
    gemm_only: bool = False,
) -> CaseResult:
    op = OPS[case.op]
    sets, timer = rotating_inputs(case, gpu, device)
    expected = op.reference(sets[0])

    torch.compiler.reset()
    samples, facts = {}, {}
    # Ours goes first, so that it is not the arm that finds Triton's templates already compiled.
    left_out = {BF16: not op.weight, QUACK: case.op not in quack.OPS}
    arms = [arm for arm in arms if not left_out.get(arm)]
    for arm in sorted(arms, key=lambda arm: arm != "ours"):
        options, function, own = options_of(arm, backends, gemm_only=gemm_only), op.function, sets
        if arm == BF16 and op.weight:
            function = _linear
            own = [(x, op.weight(*rest).bfloat16().contiguous()) for x, *rest in sets]
        listed, tuned = len(journal.decisions()), journal.stats().tuning_seconds
        start = time.perf_counter()
        if arm == QUACK:
            own = list(map(quack.arguments, sets))
            compiled = _fastest(quack.functions(), GraphTimer(own, timer.launches, device))
        else:
            compiled = torch.compile(function, dynamic=False, options=options)
        with plain_misses():
            actual = compiled(*own[0])
        seconds = time.perf_counter() - start
        facts[arm] = (
            relative_error(actual.double(), expected),
            seconds,
            journal.stats().tuning_seconds - tuned,
            journal.decisions()[listed:],
        )
        # With a quantised weight, stock can take hundreds of times as long as the others.
        fitting = _SLOW * _SAMPLE_US / _rough_us(compiled, own[0]) if op.weight else timer.launches
        own_timer = GraphTimer(own, max(1, min(timer.launches, int(fitting))), device)
        for spaced in (False, True):
            samples[arm, spaced] = own_timer.prepare(
                functools.partial(bind, compiled), spaced=spaced
            )

    times = timer.compare(samples, ROUNDS)
    return CaseResult(
        case, {arm: ArmResult(times[arm, False], times[arm, True], *facts[arm]) for arm in arms}
    )


def _fastest(functions: Sequence[Any], timer: GraphTimer[Inputs]) -> Any:
    samples = {x: timer.prepare(functools.partial(bind, x), spaced=False) for x in functions}
    times = timer.compare(samples, _CHOOSING_ROUNDS)
    return min(times, key=times.__getitem__)


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight)


def _rough_us(function: Any, inputs: Inputs) -> float:
    synchronize = torch.get_device_module(inputs[0].device).synchronize
    synchronize()
    start = time.perf_counter()
    function(*inputs)
    synchronize()
    return (time.perf_counter() - start) * 1e6


def bind(function: Any, inputs: Inputs) -> Any:
    return functools.partial(function, *inputs)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
