"""``make demo``: tunes and times a small transformer MLP, or without a GPU builds its kernels."""

from __future__ import annotations

import sys

import torch

from ..build.pool import build
from ..build.source import BuildError
from ..config.snapshot import current_settings
from ..core.problem import REFERENCE_GPUS, Gpu, Problem
from ..kernels import source_of
from ..offline.workloads import Case
from ..search import generator
from ..system import devices, journal
from ..tuning.misses import MissError

MLP = Case("demo", "mlp", 1, 8192, 3072, 768)
_KERNELS_SHOWN = 3


def time_on(gpu: Gpu, device: torch.device) -> None:
    from ..lowering.arms import nothing_tuned_yet
    from . import report
    from .runner import run_case

    print(f"Compiling three ways on {gpu.name}. Most of the wait is for Triton's templates.\n")
    with nothing_tuned_yet():
        result = run_case(MLP, ("default", "max-autotune", "ours"), gpu, device)
    print(report.HEADER, *report.rows(result), "", sep="\n")
    for decision in result.arms["ours"].decisions:
        print(f"{decision.problem}: {decision.choice or 'stock path'}\n  {decision.reason}")


def rank_and_build(why_not_timed: str) -> None:
    settings = current_settings()
    gpu = REFERENCE_GPUS["sm_90a"]
    builds = {}
    for n, k in ((MLP.n, MLP.k), (MLP.k, MLP.n)):
        problem = Problem.linear(MLP.m, n, k, bias=True)
        ranked = generator.rank(problem, gpu, settings.search)
        print(f"\n{problem}: {len(ranked)} candidates for an H100. The best-ranked kernels:")
        kernels = list({candidate.kernel: candidate for candidate in ranked}.values())
        for candidate in kernels[:_KERNELS_SHOWN]:
            print(f"  {candidate.kernel}")
            builds[candidate.kernel] = build(source_of(candidate, problem), settings)

    print()
    for name, pending in builds.items():
        binary = pending.result()
        print(
            f"{name}: built in {binary.build_seconds:.1f} s, {binary.spill_bytes} bytes spilled"
            f"{', wgmma serialised' if binary.serialised else ''}"
        )
    print(f"\n{journal.stats().builds} kernels were built now; any others came from the cache.")
    print(f"Nothing was timed: {why_not_timed}.")


def main() -> None:
    print(f"A transformer MLP in bfloat16: {MLP.m} tokens, {MLP.k} -> {MLP.n} -> {MLP.k}.")
    device = torch.device("cuda", 0)
    gpu = devices.gpu_of(device)
    try:
        if isinstance(gpu, str):
            rank_and_build(gpu)
        elif refusal := generator.gpu_refusal(gpu, current_settings().search):
            rank_and_build(refusal)
        else:
            time_on(gpu, device)
    except MissError as error:
        sys.exit(str(error))
    except BuildError as error:
        sys.exit(f"Nothing was built and nothing was timed: {error}")


if __name__ == "__main__":
    main()
