"""Times every candidate of some layers on the GPU, and keeps the times in a file.

Run as ``python -m torch_cutlass_tune.bench.sweep {workloads,random,varied} FILE.json.gz``. The
families and swizzles come from the settings. The cost model is fitted to such files.
"""

from __future__ import annotations

import argparse
import gzip
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import msgspec
import torch

from ..build import pool
from ..config.snapshot import current_settings
from ..core.decision import Candidate, Failure
from ..core.problem import Gpu, Problem
from ..kernels import source_of
from ..profiler.bench import GpuBench
from ..profiler.graph_timer import GraphTimer
from ..profiler.operands import View
from ..profiler.workload import SCREEN_ROUNDS, Workload
from ..search import generator
from ..system import devices
from . import layers

Sweeps = dict[Problem, dict[Candidate, float]]
"""Microseconds, with each problem's candidates in the order of the ranking."""

LAYERS: dict[str, Callable[[], list[Problem]]] = {
    "workloads": layers.workload_layers,
    "random": layers.random_layers,
    "varied": layers.varied_layers,
}

_FORMAT = 1
_CAREFUL_ROUNDS = 11


def the_gpu() -> Gpu:
    gpu = devices.gpu_of(torch.device("cuda", 0))
    if isinstance(gpu, str) or generator.gpu_refusal(gpu, current_settings().search):
        sys.exit("Nothing was timed: this needs a GPU that a family in the race runs on.")
    return gpu


def time_all(problem: Problem, gpu: Gpu) -> dict[Candidate, float]:
    """All take turns, and then the fastest sixth do again, for longer."""
    settings = current_settings()
    ranked = generator.rank(problem, gpu, settings.search)
    binaries = {c.kernel: pool.build(source_of(c, problem), settings) for c in ranked}
    operands = [
        View(f"{x.role} {place}", x.shape, x.strides, x.offset, x.dtype)
        for place, x in enumerate(problem.inputs())
    ]
    workload = Workload(problem, gpu, torch.device("cuda", 0), operands)
    bench = GpuBench(
        workload, lambda candidate: pool.wait_for(binaries[candidate.kernel]), GraphTimer
    )

    def times_of(candidates: Sequence[Candidate], rounds: int) -> Iterator[tuple[Candidate, float]]:
        results = bench.screen(candidates, rounds)
        for candidate in candidates:
            if isinstance(result := results[candidate], Failure):
                sys.exit(f"{problem}: {result}")
            yield candidate, result

    rough = dict(times_of(ranked, SCREEN_ROUNDS))
    fastest = sorted(ranked, key=rough.__getitem__)[: max(24, len(ranked) // 6)]
    careful = dict(times_of(fastest, _CAREFUL_ROUNDS))
    # The card runs at another clock in each pass.
    scale = statistics.median(careful[candidate] / rough[candidate] for candidate in careful)
    return {c: careful.get(c, rough[c] * scale) for c in ranked}


def save(path: Path, gpu: Gpu, sweeps: Sweeps) -> None:
    fields = {
        "format": _FORMAT,
        "gpu": asdict(gpu),
        "sweeps": [
            {"problem": asdict(p), "times": [[*astuple(c), round(t, 3)] for c, t in times.items()]}
            for p, times in sweeps.items()
        ],
    }
    path.write_bytes(gzip.compress(json.dumps(fields).encode(), mtime=0))


def load(path: Path) -> tuple[Gpu, Sweeps]:
    fields = json.loads(gzip.decompress(path.read_bytes()))
    if fields["format"] != _FORMAT:
        raise ValueError(f"{path} has format {fields['format']}; this release reads {_FORMAT}")
    return Gpu(**fields["gpu"]), {
        msgspec.convert(sweep["problem"], Problem): {
            Candidate(family, kernel, swizzle, raster, split=split): time_us
            for family, kernel, swizzle, raster, split, time_us in sweep["times"]
        }
        for sweep in fields["sweeps"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", choices=LAYERS)
    parser.add_argument("file", type=Path, help="written after every layer")
    arguments = parser.parse_args()
    gpu = the_gpu()
    sweeps: Sweeps = {}
    for problem in LAYERS[arguments.layers]():
        times = sweeps[problem] = time_all(problem, gpu)
        save(arguments.file, gpu, sweeps)
        print(f"{problem}: {len(times)} candidates, the best at {min(times.values()):.1f} us")


if __name__ == "__main__":
    main()
