"""``cutlass-tune candidates``."""

import json
from dataclasses import asdict, replace
from typing import Annotated

import typer

from .. import generator
from ..config.schema import CAP, SETTINGS, SWIZZLE_VALUES
from ..problem import REFERENCE_GPUS, Problem
from .arguments import fail, parse_shape, settings

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def candidates(
    shape: Annotated[
        str, typer.Option(metavar="MxNxK", help="A linear layer: M rows, K in, N out.")
    ],
    arch: Annotated[str, typer.Option(help="The GPU architecture to rank for.")] = "sm_90a",
    dtype: Annotated[str, typer.Option(help="bf16 or fp16.")] = "bf16",
    cap: Annotated[int | None, typer.Option(help="List at most this many.")] = None,
    swizzles: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="In place of cutlass_swizzle_values.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List a GEMM's candidates, most promising first. Needs no GPU and builds nothing."""
    problem = Problem.linear(*parse_shape(shape), _DTYPES.get(dtype, dtype))
    gpu = REFERENCE_GPUS.get("sm_90a" if arch == "sm_90" else arch)
    if gpu is None:
        fail(f"--arch must be {' or '.join(REFERENCE_GPUS)}; got {arch!r}")
    if problem.dtype not in _DTYPES.values():
        fail(f"--dtype must be {' or '.join(_DTYPES)}; got {dtype!r}")

    search = settings().search
    try:
        if cap is not None:
            search = replace(search, cap=SETTINGS[CAP].check(cap, f"--cap ({CAP})"))
        if swizzles is not None:
            setting = SETTINGS[SWIZZLE_VALUES]
            values = setting.check(setting.read(swizzles), f"--swizzles ({SWIZZLE_VALUES})")
            search = replace(search, swizzles=tuple(sorted(set(values))))
    except ValueError as error:
        fail(str(error))

    ranked = generator.rank(problem, gpu, search)[: search.cap]
    if refusal := generator.refusal(problem, gpu):
        typer.echo(f"cutlass-tune: {problem} takes the stock path: {refusal}", err=True)
    if as_json:
        typer.echo(json.dumps([asdict(candidate) for candidate in ranked], indent=1))
    else:
        for place, candidate in enumerate(ranked, 1):
            typer.echo(f"{place:>4}  {candidate}")
