"""``cutlass-tune candidates``."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ..core.problem import Problem
from ..search import generator
from ..search.plan import SearchPlan
from . import arguments


def candidates(
    shape: Annotated[
        str, typer.Option(metavar="MxNxK", help="A linear layer: M rows, K in, N out.")
    ],
    arch: arguments.Arch = "sm_90a",
    dtype: arguments.Dtype = "bf16",
    cap: Annotated[int | None, typer.Option(help="List at most this many.")] = None,
    swizzles: arguments.Swizzles = None,
    as_json: arguments.Json = False,
    families: arguments.Families = None,
) -> None:
    """List a GEMM's candidates, most promising first. Needs no GPU and builds nothing."""
    problem = Problem.linear(*arguments.parse_shape(shape), arguments.parse_dtype(dtype))
    gpu = arguments.parse_arch(arch)
    search = arguments.search(cap, swizzles, families)

    plan = SearchPlan.make(problem, gpu, search)
    ranked = plan.ranked if search.cap is None else plan.shortlist
    if refusal := generator.refusal(problem, gpu, search):
        typer.echo(f"cutlass-tune: {problem} takes the stock path: {refusal}", err=True)
    if as_json:
        typer.echo(json.dumps([asdict(candidate) for candidate in ranked], indent=1))
    else:
        for place, candidate in enumerate(ranked, 1):
            typer.echo(f"{place:>4}  {candidate}")
