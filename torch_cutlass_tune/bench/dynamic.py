"""Times one dynamic graph at several M, against a static graph for each. Needs a GPU.

Run as ``python -m torch_cutlass_tune.bench.dynamic [NxK | --fused]``.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental import _config

from ..core.problem import Gpu
from ..lowering.arms import nothing_tuned_yet
from ..offline.workloads import OPS, Case, load_cases
from ..system import journal
from .runner import ROUNDS, bind, options_of, relative_error, rotating_inputs
from .sweep import the_gpu

SIZES, FUSED_SIZES = (1, 7, 16, 100, 1000, 8192), (2, 16, 100, 1000, 5000, 16384)

shapes: Any = _config


@dataclass(frozen=True)
class Row:
    m: int
    default_us: float
    static_us: float
    dynamic_us: float
    error: float
    """Of the dynamic graph."""


def dynamic_graph(case: Case, inputs: Sequence[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Compiled for every M, with ``inputs`` as its first."""
    op = OPS[case.op]
    taller = op.inputs(replace(case, m=case.m + 1), functools.partial(torch.empty, device="meta"))
    marked = [tensor.detach() for tensor in inputs]
    for tensor, other in zip(marked, taller, strict=True):
        if tensor.shape != other.shape:
            torch._dynamo.mark_dynamic(tensor, 0)

    def of_any_size(*tensors: torch.Tensor) -> torch.Tensor:
        return op.function(*tensors)

    compiled = torch.compile(of_any_size, options=options_of("ours", None, gemm_only=True))
    with shapes.patch(backed_size_oblivious=True):  # or torch makes another graph for M = 1
        compiled(*marked)
    return compiled


def rows(case: Case, sizes: Sequence[int], gpu: Gpu, device: torch.device) -> Iterator[Row]:
    torch.compiler.reset()
    op, before = OPS[case.op], journal.stats().tuning_seconds
    dynamic = dynamic_graph(case, rotating_inputs(case, gpu, device)[0][0])
    print(f"{case.op} {case.shape}: tuned in {journal.stats().tuning_seconds - before:.1f} s")
    for m in sizes:
        sets, timer = rotating_inputs(replace(case, m=m), gpu, device)
        samples = {}
        for arm in ("default", "ours"):
            options = options_of(arm, None, gemm_only=True)
            static = torch.compile(op.function, dynamic=False, options=options)
            static(*sets[0])
            samples[arm] = timer.prepare(functools.partial(bind, static), spaced=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            expected = op.reference(sets[0])
            error = relative_error(dynamic(*sets[0]).double(), expected)
            samples["dynamic"] = timer.prepare(functools.partial(bind, dynamic), spaced=False)
        times = timer.compare(samples, ROUNDS)
        yield Row(m, times["default"], times["ours"], times["dynamic"], error)


def summary(found: Sequence[Row]) -> str:
    over_static = statistics.geometric_mean(row.dynamic_us / row.static_us for row in found)
    worst = min(row.default_us / row.dynamic_us for row in found)
    return f"Dynamic takes {over_static:.3f} of static's time, and is {worst:.3f}x plain at worst"


def _layer(text: str) -> Case:
    n, k = map(int, text.split("x"))
    return Case("dynamic", "linear", 1, 4096, n, k)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("layer", nargs="?", type=_layer, metavar="NxK", help="a linear layer")
    what.add_argument("--fused", action="store_true", help="the benchmark's fused cases")
    arguments = parser.parse_args()
    cases, sizes = [arguments.layer or _layer("4096x4096")], SIZES
    if arguments.fused:
        cases, sizes = [case for case in load_cases() if case.group == "fused"], FUSED_SIZES
    gpu, device = the_gpu(), torch.device("cuda", 0)
    torch._dynamo.config.recompile_limit = 2 * len(sizes)

    print(f"{gpu.name}\nM | default us | static us | dynamic us | error")
    found = []
    for case in cases:
        with nothing_tuned_yet():
            for row in rows(case, sizes, gpu, device):
                times = (f"{x:.1f}" for x in (row.default_us, row.static_us, row.dynamic_us))
                print(row.m, *times, f"{row.error:.1e}", sep=" | ", flush=True)
                found.append(row)
    print(summary(found))


if __name__ == "__main__":
    main()
