"""``cutlass-tune bench``."""

import json
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import devices
from ..bench.workloads import load_cases
from .arguments import choose, fail, settings

_ARMS = ("default", "max-autotune", "ours")


def bench(
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="Only these classes, such as large,short_k.")
    ] = None,
    arms: Annotated[
        list[str] | None, typer.Option("--arm", help=f"Only these of {', '.join(_ARMS)}.")
    ] = None,
    backends: Annotated[
        str | None,
        typer.Option(help="max_autotune_gemm_backends for our arm; ATEN,CUTLASS is quickest."),
    ] = None,
    json_path: Annotated[
        Path, typer.Option("--json", help="Where the results are written, after every case.")
    ] = Path("cutlass-tune-bench.json"),
) -> None:
    """Time the benchmark's cases through torch.compile: default, stock max-autotune and ours."""
    cases = load_cases()
    groups = choose("--class", classes, dict.fromkeys(case.group for case in cases))
    chosen_arms = choose("--arm", arms, _ARMS)
    settings()
    if json_path.is_dir() or not json_path.parent.is_dir():
        fail(f"--json must name a file in a directory that exists; got {str(json_path)!r}")
    device = torch.device("cuda", 0)
    gpu = devices.gpu_of(device)
    if isinstance(gpu, str):
        fail(f"nothing was timed: {gpu}", status=1)

    from ..bench import report  # these import Inductor, which takes seconds
    from ..bench.runner import run_case
    from ..lowering.arms import nothing_tuned_yet
    from ..tuner import MissError

    typer.echo(f"{gpu.name}, torch {torch.__version__}\n{report.HEADER}")
    results = []
    with nothing_tuned_yet():
        for case in cases:
            if case.group in groups:
                try:
                    results.append(run_case(case, chosen_arms, gpu, device, backends))
                except MissError as error:
                    fail(str(error), status=1)
                typer.echo("\n".join(report.rows(results[-1])))
                json_path.write_text(json.dumps(report.as_json(results, gpu, backends), indent=1))
    typer.echo("\n".join(["", *report.summary_rows(results), f"Written to {json_path}"]))
