"""``cutlass-tune bench``."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..bench.models import MODELS
from ..config.presets import check_spelling
from ..offline.workloads import load_cases
from ..system import devices
from .arguments import choose, fail, plain_errors, settings

_ARMS = ("default", "max-autotune", "ours", "bf16", "quack")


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
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help=f"Whole models in place of the cases: all, or some of {', '.join(MODELS)}.",
        ),
    ] = None,
    profile: Annotated[
        bool,
        typer.Option("--profile", help="With one --model: add its kernels' times to the file."),
    ] = False,
    gemm_only: Annotated[
        bool,
        typer.Option(
            "--gemm-only",
            help="In our arm, tune GEMMs and no other kernels, as max_autotune_gemm does.",
        ),
    ] = False,
) -> None:
    """Time the benchmark's cases through torch.compile: default, stock max-autotune and ours."""
    cases = load_cases()
    groups = choose("--class", classes, dict.fromkeys(case.group for case in cases))
    cases = [case for case in cases if case.group in groups and (classes or not models)]
    names = choose("--model", models, ["all", *MODELS]) if models else []
    chosen_models = [model for name, model in MODELS.items() if {name, "all"} & {*names}]
    if profile and len(chosen_models) != 1:
        fail("--profile needs exactly one --model, since it can slow what is timed after it")
    if chosen_models and importlib.util.find_spec("transformers") is None:
        fail("--model needs the transformers package: pip install 'transformers>=5'")
    if any(m.lora_rank for m in chosen_models) and importlib.util.find_spec("peft") is None:
        fail("a LoRA model needs the peft package: pip install peft")
    if any(m.quantised for m in chosen_models) and importlib.util.find_spec("torchao") is None:
        fail("a quantised model needs the torchao package: pip install torchao")
    chosen_arms = choose("--arm", arms, _ARMS)
    if "quack" in chosen_arms and importlib.util.find_spec("quack") is None:
        if arms:
            fail("the arm quack needs its package: pip install quack-kernels")
        chosen_arms.remove("quack")
    with plain_errors():
        check_spelling(backends or "")
    settings()
    if json_path.is_dir() or not json_path.parent.is_dir():
        fail(f"--json must name a file in a directory that exists; got {str(json_path)!r}")
    device = torch.device("cuda", 0)
    gpu = devices.gpu_of(device)
    if isinstance(gpu, str):
        fail(f"nothing was timed: {gpu}", status=1)

    from ..bench import model_report, report  # these import Inductor, which takes seconds
    from ..bench.model_runner import ModelResult, run_model
    from ..bench.runner import CaseResult, run_case
    from ..lowering.arms import nothing_tuned_yet
    from ..tuning.misses import MissError

    results: list[CaseResult] = []
    of_models: list[ModelResult] = []

    def show(lines: list[str], header: str, is_first: bool) -> None:
        typer.echo("\n".join([header] * is_first + lines))
        data = report.as_json(results, gpu, backends)
        data |= {"gemm_only": gemm_only, "models": list(map(model_report.as_json, of_models))}
        json_path.write_text(json.dumps(data, indent=1))

    typer.echo(f"{gpu.name}, torch {torch.__version__}")
    try:
        with nothing_tuned_yet():
            for case in cases:
                results.append(
                    run_case(case, chosen_arms, gpu, device, backends, gemm_only=gemm_only)
                )
                show(report.rows(results[-1]), report.HEADER, len(results) == 1)
        for model in chosen_models:
            of_models.append(
                run_model(
                    model, chosen_arms, device, backends, profiles=profile, gemm_only=gemm_only
                )
            )
            show(model_report.rows(of_models[-1]), model_report.HEADER, len(of_models) == 1)
    except MissError as error:
        fail(str(error), status=1)
    summary = [*report.summary_rows(results), *model_report.summary_rows(of_models)]
    typer.echo("\n".join(["", *summary, f"Written to {json_path}"]))
