"""Runs a test of one GEMM under the ``ci`` preset in new processes: what it costs, what it picks.

Run as ``python -m torch_cutlass_tune.bench.ci``, on the GPU. It needs pytest.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from .arguments import parse_shape
from .sweep import the_gpu

_TEST = """
import json, pathlib, time
import torch, torch_cutlass_tune

def test_one_gemm(assert_cutlass_ran):
    x, w = (torch.randn(rows, {k}, dtype=torch.bfloat16, device="cuda") for rows in ({m}, {n}))
    start = time.monotonic()
    with assert_cutlass_ran():
        torch.compile(lambda x, w: x @ w.T, mode="max-autotune")(x, w)
    stats, (decision,) = torch_cutlass_tune.stats(), torch_cutlass_tune.decisions()
    run = [stats.tuning_seconds, time.monotonic() - start, stats.builds, decision.choice]
    pathlib.Path("run.json").write_text(json.dumps(run))
"""


@dataclass(frozen=True)
class _Run:
    tuning_seconds: float
    call_seconds: float
    """The whole first call, with Dynamo's and Inductor's own work."""
    builds: int
    choice: str


def _run(directory: Path, inductor_cache: str) -> _Run:
    # A checkout that is not installed has the plugin beside the package, and no entry point.
    path = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR": str(directory / "ours"),
        "TORCHINDUCTOR_CACHE_DIR": str(directory / inductor_cache),
        "TRITON_CACHE_DIR": str(directory / inductor_cache / "triton"),
    }
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_cutlass_tune"]
    result = subprocess.run(
        [*pytest, "--cutlass-tune-preset=ci"],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(f"The test failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
    return _Run(*json.loads((directory / "run.json").read_text()))


def _print(label: str, runs: list[_Run]) -> None:
    ours = [run.tuning_seconds for run in runs]
    print(
        f"{label}: tuning_seconds {statistics.median(ours):.2f} "
        f"({min(ours):.2f} to {max(ours):.2f}), "
        f"whole first call {statistics.median(run.call_seconds for run in runs):.1f} s, "
        f"{sum(run.builds for run in runs)} builds in {len(runs)} runs"
    )
    for choice, count in Counter(run.choice for run in runs).most_common():
        print(f"  {count:>2} x {choice}", flush=True)


def main(
    shape: Annotated[str, typer.Option(metavar="MxNxK")] = "1024x1024x1024",
    cold: Annotated[int, typer.Option(min=1, help="Runs that start with empty caches.")] = 10,
    warm: Annotated[int, typer.Option(min=0, help="How many of those are run again.")] = 3,
    jobs: Annotated[int, typer.Option(min=1, help="Runs at once. They slow each other.")] = 1,
) -> None:
    m, n, k = parse_shape(shape)
    print(f"{the_gpu().name}, {shape}, {jobs} at once", flush=True)
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(jobs) as pool:
        directories = [Path(root, str(index)) for index in range(cold)]
        for directory in directories:
            directory.mkdir()
            (directory / "pytest.ini").touch()
            (directory / "test_gemm.py").write_text(_TEST.format(m=m, n=n, k=k))
        for label, count, inductor_cache in (
            ("cold", cold, "inductor"),
            ("warm", warm, "inductor"),
            ("warm, but for Inductor's cache", warm, "empty"),
        ):
            if runs := list(pool.map(_run, directories[:count], [inductor_cache] * count)):
                _print(label, runs)


if __name__ == "__main__":
    typer.run(main)
