"""Times what a launch costs the host without CUDA graphs, against ``torch.mm``. Needs a GPU.

Run as ``python -m torch_cutlass_tune.bench.launch``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..config.snapshot import current_settings
from ..core.calls import Call
from ..core.problem import Problem
from ..profiler.graph_timer import GraphTimer
from ..runtime.gemm import Gemm
from ..runtime.table import Bucket, Table
from ..search import generator
from .sweep import the_gpu

_LAYERS = ((16, 4096, 4096), (2048, 2048, 512))
_ROUNDS = 101


def main() -> None:
    gpu, device = the_gpu(), torch.device("cuda", 0)
    print(f"{gpu.name}: microseconds of host time for each call")
    for m, n, k in _LAYERS:
        problem = Problem.linear(m, n, k)
        candidate = generator.rank(problem, gpu, current_settings().search)[0]
        x, w, out = (
            torch.randn(shape, dtype=torch.bfloat16, device=device)
            for shape in ((m, k), (n, k), (m, n))
        )

        gemms: dict[str, Callable[..., object]] = {
            "torch.mm": torch.mm,
            "static": Gemm(Table.static(problem, candidate).text),
            "dynamic": _dynamic(Bucket(problem, candidate, limit=m)),
            "dynamic, to ATen": _dynamic(Bucket(problem, None, limit=m)),
        }
        timer = GraphTimer([(x, w.T, out)], 1, device)
        binds = {name: functools.partial(_bind, gemm) for name, gemm in gemms.items()}
        times = timer.host(binds, _ROUNDS)
        print(f"{problem}:", "; ".join(f"{name} {time:.1f}" for name, time in times.items()))


def _dynamic(bucket: Bucket) -> Callable[..., object]:
    table = Table((bucket,), "m", Call("mm", "bfloat16"), has_library=True)
    return functools.partial(Gemm(table.text), sizes=bucket.problem.sizes)


def _bind(gemm: Callable[..., object], tensors: tuple[torch.Tensor, ...]) -> Callable[[], object]:
    return functools.partial(gemm, *tensors[:2], out=tensors[2])


if __name__ == "__main__":
    main()
