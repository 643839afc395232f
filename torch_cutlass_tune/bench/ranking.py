"""Measures the cost model: times every candidate of random linear layers, on the GPU.

Run as ``python -m torch_cutlass_tune.bench.ranking [times.json]``. The file gets every time.
"""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .layers import random_layers
from .sweep import the_gpu, time_all

_CAPS = (1, 4, 10, 24)


def loss_under_cap(ranked_times: Sequence[float], cap: int) -> float:
    """How much slower the best of the first ``cap`` candidates is than the best of all."""
    return min(ranked_times[:cap]) / min(ranked_times) - 1


def main() -> None:
    gpu = the_gpu()
    sweeps = {problem: time_all(problem, gpu) for problem in random_layers()}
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
