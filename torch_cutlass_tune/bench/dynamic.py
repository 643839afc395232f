"""Times one dynamic graph at several M, against a static graph for each. Needs a GPU.

Run as ``python -m torch_cutlass_tune.bench.dynamic [NxK]``.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from typing import Any

import torch
from torch.fx.experimental import _config

from ..lowering.arms import nothing_tuned_yet
from ..offline.workloads import OPS, Case
from ..system import journal
from .runner import ROUNDS, bind, options_of, rotating_inputs
from .sweep import the_gpu

SIZES = (1, 7, 16, 100, 1000, 8192)
_EXAMPLE = 4096

shapes: Any = _config


def _dynamic(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return OPS["linear"].function(x, w)


def _sizes(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", nargs="?", type=_sizes, default=(4096, 4096), metavar="NxK")
    n, k = parser.parse_args().layer
    gpu, device, op = the_gpu(), torch.device("cuda", 0), OPS["linear"]
    torch._dynamo.config.recompile_limit = 2 * len(SIZES)

    def inputs_at(m: int) -> Any:
        return rotating_inputs(Case("dynamic", "linear", 1, m, n, k), gpu, device)

    with nothing_tuned_yet():
        dynamic = torch.compile(_dynamic, options=options_of("ours", None))
        x, w = inputs_at(_EXAMPLE)[0][0]
        torch._dynamo.mark_dynamic(x, 0)
        start = time.perf_counter()
        with shapes.patch(backed_size_oblivious=True):  # or torch makes another graph for M = 1
            dynamic(x, w)
        seconds = time.perf_counter() - start
        print(f"{gpu.name}: {len(journal.decisions())} buckets, compiled in {seconds:.1f} s")
        print("M | default us | static us | dynamic us | dynamic over static | error")

        ratios = []
        for m in SIZES:
            sets, timer = inputs_at(m)
            samples = {}
            for arm in ("default", "ours"):
                static = torch.compile(op.function, dynamic=False, options=options_of(arm, None))
                static(*sets[0])
                samples[arm] = timer.prepare(functools.partial(bind, static), spaced=False)
            with torch.compiler.set_stance("fail_on_recompile"):
                expected = op.reference(sets[0])
                error = float((dynamic(*sets[0]).double() - expected).norm() / expected.norm())
                samples["dynamic"] = timer.prepare(functools.partial(bind, dynamic), spaced=False)
            times = timer.compare(samples, ROUNDS)
            ratios.append(times["dynamic"] / times["ours"])
            cells = (f"{time_us:.1f}" for time_us in times.values())
            print(m, *cells, f"{ratios[-1]:.3f}", f"{error:.1e}", sep=" | ")
    print(f"Mean time of the dynamic graph over the static ones: {statistics.mean(ratios):.3f}")


if __name__ == "__main__":
    main()
