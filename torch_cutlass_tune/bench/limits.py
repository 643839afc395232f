"""Measures the card's limits, and gives the share of them that each bfloat16 case reached.

Run as ``python -m torch_cutlass_tune.bench.limits RESULTS.json``, on the card that made the file.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ..offline.workloads import GROUPED, OPS, Case
from ..profiler.graph_timer import GraphTimer
from ..system.documents import FileError
from . import results
from .runner import ROUNDS
from .sweep import the_gpu

_SIDE, _TENSOR_BYTES, _LAUNCHES = 8192, 2**30, 4


@dataclass(frozen=True)
class Limits:
    flops_per_us: float
    bytes_per_us: float

    def least_us(self, case: Case) -> dict[str, float] | None:
        """What each limit alone allows, if every tensor moves once. Only for dense bfloat16."""
        op = OPS[case.op]
        inputs = op.inputs(case, functools.partial(torch.empty, device="meta"))
        if inputs[0].dtype != torch.bfloat16 or op.weight or case.op == GROUPED:
            return None
        moved = sum(tensor.nbytes for tensor in (*inputs, op.function(*inputs)))
        return {"math": case.flops / self.flops_per_us, "memory": moved / self.bytes_per_us}


def measure(device: torch.device) -> Limits:
    """The product is of zeros, which draw the least power, so that the clock stays highest."""
    a, b, out = torch.zeros(3, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, _TENSOR_BYTES // 4, device=device)

    def time_us(call: Callable[[], object]) -> float:
        timer = GraphTimer([call], _LAUNCHES, device)
        return timer.compare({call: timer.prepare(lambda only: only, spaced=False)}, ROUNDS)[call]

    return Limits(
        2 * _SIDE**3 / time_us(lambda: torch.mm(a, b.T, out=out)),
        _TENSOR_BYTES / min(time_us(source.sum), time_us(lambda: target.copy_(source)) / 2),
    )


def rows(run: results.Results, limits: Limits) -> Iterator[str]:
    yield (
        f"{run.gpu}: {limits.flops_per_us / 1e6:.0f} TFLOP/s, {limits.bytes_per_us / 1e6:.2f} TB/s"
    )
    groups: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for timed in run.cases:
        if timed.op in OPS and (least := limits.least_us(timed.case)):
            bound = max(least, key=least.__getitem__)
            shares = {name: least[bound] / arm.time_us for name, arm in timed.arms.items()}
            yield f"{timed.group:<9}{timed.op:<14}{timed.case.shape:<17}{bound:<8}{_text(shares)}"
            for name, share in shares.items():
                groups[timed.group][name].append(share)
    for group, arms in groups.items():
        means = {name: statistics.geometric_mean(values) for name, values in arms.items()}
        yield f"{group:<9}{'geometric mean':<39}{_text(means)}"


def _text(shares: dict[str, float]) -> str:
    return ", ".join(f"{arm} {share:.0%}" for arm, share in shares.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    try:
        run = results.read(parser.parse_args().results)
    except FileError as error:
        parser.error(str(error))
    if (gpu := the_gpu()).name != run.gpu:
        parser.error(f"the results are from {run.gpu}, and this card is {gpu.name}")
    print(*rows(run, measure(torch.device("cuda", 0))), sep="\n")


if __name__ == "__main__":
    main()
