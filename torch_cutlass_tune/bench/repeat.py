"""Tunes one layer ten times from no stored decision, and times the results against each other.

Run as ``python -m torch_cutlass_tune.bench.repeat MxNxK ...``, on the GPU.
"""

import functools
import types
from collections import Counter
from typing import Annotated

import torch
import typer

from ..core.problem import Gpu
from ..lowering.arms import nothing_tuned_yet
from ..offline.workloads import OPS, Case
from ..system import journal
from . import runner
from .arguments import parse_shape
from .sweep import the_gpu

_TUNINGS = 10


@torch.no_grad()
def _repeat(case: Case, gpu: Gpu) -> None:
    sets, timer = runner.rotating_inputs(case, gpu, torch.device("cuda", 0))
    function = OPS[case.op].function
    options = runner.options_of("ours", None)
    samples, choices = {}, []
    for turn in range(_TUNINGS):
        # Dynamo keeps what it has compiled with the code object.
        copy = types.FunctionType(function.__code__.replace(), function.__globals__)
        compiled = torch.compile(copy, dynamic=False, options=options)
        journal.decisions(reset=True)
        with nothing_tuned_yet():
            compiled(*sets[0])
        choices += [f"{d.choice} ({d.source})" for d in journal.decisions()]
        samples[turn] = timer.prepare(functools.partial(runner.bind, compiled), spaced=False)

    times = sorted(timer.compare(samples, runner.ROUNDS).values())
    print(
        f"{case.shape}: {times[0]:.2f} to {times[-1]:.2f} us, {times[-1] / times[0] - 1:.1%} apart"
    )
    for choice, count in Counter(choices).most_common():
        print(f"  {count:>2} x {choice}")


def main(shapes: Annotated[list[str], typer.Argument(metavar="MxNxK...")]) -> None:
    cases = [Case("repeat", "linear", 1, *parse_shape(shape)) for shape in shapes]
    gpu = the_gpu()
    print(gpu.name)
    for case in cases:
        _repeat(case, gpu)


if __name__ == "__main__":
    typer.run(main)
