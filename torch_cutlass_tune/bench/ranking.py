"""Measures the cost model: times every candidate of random linear layers, on the GPU.

Run as ``python -m torch_cutlass_tune.bench.ranking [times.json]``. The file gets every time,
which is what the model's constants are fitted to.
"""

from __future__ import annotations

import json
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from .. import devices, generator
from ..build.pool import build
from ..config.snapshot import current_settings
from ..decision import Candidate
from ..kernels import source_of
from ..problem import Gpu, Problem
from ..profiler.bench import Arena, GpuBench
from ..profiler.operands import View

_LAYERS = 30
_CAPS = (1, 4, 10, generator.DEFAULT_BUDGET)


def random_layers(count: int, seed: int = 0) -> list[Problem]:
    """Log-uniform sizes: M from 8 to 16384, and N and K from 512 to 16384 in steps of 64."""
    uniform = random.Random(seed).uniform

    def size(lowest: int, highest: int) -> int:
        return round(2 ** uniform(lowest, highest))

    return [Problem.linear(size(3, 14), 64 * size(3, 8), 64 * size(3, 8)) for _ in range(count)]


def loss_under_cap(ranked_times: Sequence[float], cap: int) -> float:
    """How much slower the best of the first ``cap`` candidates is than the best of all."""
    return min(ranked_times[:cap]) / min(ranked_times) - 1


def _time_all(problem: Problem, gpu: Gpu, device: torch.device) -> dict[Candidate, float]:
    settings = current_settings()
    ranked = generator.rank(problem, gpu, settings.search)
    binaries = {c.kernel: build(source_of(c), settings) for c in ranked}
    operands = {role: View(role, *problem.views()[role]) for role in "ab"}
    bench = GpuBench(Arena(problem, gpu, device, operands, {}), binaries, lambda: None)
    times = bench.screen(ranked)
    if bench.failures:
        sys.exit(f"{problem}: {bench.failures[0]}")
    return {candidate: times[candidate] for candidate in ranked}


def main() -> None:
    device = torch.device("cuda", 0)
    gpu = devices.gpu_of(device)
    problems = random_layers(_LAYERS)
    if isinstance(gpu, str) or generator.gpu_refusal(gpu, current_settings().search):
        sys.exit("Nothing was timed: this needs a GPU that a family in the race runs on.")

    sweeps = {problem: _time_all(problem, gpu, device) for problem in problems}
    sizes = [len(times) for times in sweeps.values()]
    print(f"{gpu.name}: {len(sweeps)} layers of {min(sizes)} to {max(sizes)} candidates")
    for cap in _CAPS:
        losses = [loss_under_cap(list(times.values()), cap) for times in sweeps.values()]
        print(f"cap {cap:>2}: {statistics.mean(losses):.1%} slower, {max(losses):.1%} at worst")
    if sys.argv[1:]:
        rows = [
            {"problem": asdict(problem), **asdict(candidate), "time_us": time_us}
            for problem, times in sweeps.items()
            for candidate, time_us in times.items()
        ]
        Path(sys.argv[1]).write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
