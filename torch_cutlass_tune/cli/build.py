"""``cutlass-tune build``."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from ..build import pool
from ..build.source import Binary, BuildError, RejectedError, Source
from ..core.decision import Candidate
from ..core.problem import Gpu, Problem
from ..core.settings import Settings
from ..kernels import source_of
from ..search import generator
from ..search.plan import SearchPlan
from ..system.files import why_unwritable
from . import arguments
from .arguments import fail

_LARGE = (8192, 8192, 8192)


def build(
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="MxNxK",
            help="A linear layer: M rows, K in, N out. May be repeated. "
            "Without it, the kernels for every aligned layer are built.",
        ),
    ] = None,
    arch: arguments.Arch = "sm_90a",
    dtype: arguments.Dtype = "bf16",
    bias: Annotated[bool, typer.Option("--bias", help="The layers have a bias.")] = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also the two GEMMs of their gradients.")
    ] = False,
    families: arguments.Families = None,
    cap: Annotated[int | None, typer.Option(help="In place of the setting.")] = None,
    swizzles: arguments.Swizzles = None,
    as_json: arguments.Json = False,
) -> None:
    """Fill the cache with the kernels that tuning would build. Needs no GPU."""
    gpu, dtype = arguments.parse_arch(arch), arguments.parse_dtype(dtype)
    sizes = [arguments.parse_shape(shape) for shape in shapes or ()]
    if not sizes and (cap is not None or swizzles is not None):
        fail("--cap and --swizzles need --shape: without one, every kernel is built")
    settings = replace(arguments.settings(), search=arguments.search(cap, swizzles, families))
    if fault := why_unwritable(settings.cache_dir):
        fail(fault, status=1)

    layers = [Problem.linear(*size, dtype, bias=bias) for size in sizes or [_LARGE]]
    problems = [p for layer in layers for p in (layer, *(layer.gradients() if backward else ()))]
    sources = [s for p in problems for s in _sources(p, gpu, settings, every=not sizes)]
    if not sources:
        fail("there is nothing to build", status=1)
    for source in sources:
        obstacle = pool.obstacle(source, settings)
        if not isinstance(obstacle, RejectedError | None):
            fail(f"nothing was built: {obstacle}", status=1)
    _build_all(list(dict.fromkeys(sources)), settings, as_json)


def _sources(problem: Problem, gpu: Gpu, settings: Settings, *, every: bool) -> list[Source]:
    search = settings.search
    if refusal := generator.refusal(problem, gpu, search):
        typer.echo(f"cutlass-tune: {problem} takes the stock path: {refusal}", err=True)
    if every:
        return [
            family.source(kernel)
            for family in generator.families(gpu, search)
            if family.refusal(problem, gpu) is None
            for kernel in family.kernels(problem, gpu)
            if generator.is_allowed(kernel, search)
        ]

    def is_not_rejected(candidate: Candidate) -> bool:
        return not isinstance(pool.obstacle(source_of(candidate, problem), settings), RejectedError)

    return [
        source_of(c, problem)
        for c in SearchPlan.make(problem, gpu, search, is_not_rejected).shortlist
    ]


def _build_all(sources: list[Source], settings: Settings, as_json: bool) -> None:
    there_before = {source for source in sources if pool.cached(source, settings)}
    pending = {source: pool.build(source, settings) for source in sources}
    stored, errors = set(), []
    for place, source in enumerate(sources, 1):
        try:
            outcome = _summary(pool.wait_for(pending[source]))
        except BuildError as error:
            errors.append(error)
            outcome = str(error).partition("\n")[0]
        else:
            if pool.cached(source, settings):
                stored.add(source)
            else:
                outcome += ", but not stored"
        typer.echo(f"[{place}/{len(sources)}] {source.symbol}: {outcome}", err=as_json)

    built, failed = len(stored - there_before), len(sources) - len(stored)
    if as_json:
        counts = {"kernels": len(stored), "built": built, "failed": failed}
        typer.echo(json.dumps({"directory": str(settings.cache_dir), **counts}, indent=1))
    else:
        typer.echo(
            f"{len(stored)} kernels are in {settings.cache_dir}, of which {built} were built now."
        )
    faults = []
    # Tuning does without a rejected kernel, but would try any other again.
    if errors and (not stored or not all(isinstance(error, RejectedError) for error in errors)):
        faults.append(f"{len(errors)} kernels could not be built")
    if lost := failed - len(errors):
        faults.append(f"{lost} kernels could not be stored in {settings.cache_dir}")
    if faults:
        fail(", and ".join(faults), status=1)


def _summary(binary: Binary) -> str:
    return f"{binary.registers} registers, {binary.build_seconds:.1f} s to build"
