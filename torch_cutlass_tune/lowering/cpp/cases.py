"""The launch plans of one GEMM for all its sizes, from running the planning code on formulas."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import sympy
from torch._inductor.virtualized import V

from ...core.problem import Gpu
from ...kernels import FAMILIES
from ...kernels.family import Planned
from ...kernels.formula import Sizes, Trace
from ...kernels.plan import LaunchPlan
from ...runtime.table import Bucket, Table
from ..symbols import UNDEFINED, Size, simplified, size_at, symbols_in

# Every small size, and then steps of 3%, each aligned and not. A plan that serves only sizes
# between two of these is not found, and they fall back.
_STEPS = (8 * int(32 * 1.03**step) for step in range(375))
_TRIED = sorted({*range(1, 256), *(size + odd for size in _STEPS for odd in (0, 1))})


class Case(NamedTuple):
    trace: Trace
    bucket: Bucket
    plan: LaunchPlan


def variables_of(sizes: Iterable[Size]) -> list[sympy.Expr]:
    """Those that a call passes, of a symbolic problem's ``sizes``."""
    return [*dict.fromkeys(size for size in sizes if type(size) is not int)]


def cases_of(
    table: Table, sizes: Sequence[Size], examples: Iterable[Sizes], gpu: Gpu, all_sms: int
) -> Iterator[Case]:
    """One for each way in which the variables' ``examples`` are launched. No two overlap."""
    variables, traces = variables_of(sizes), list[Trace]()
    for example in examples:
        if any(trace.covers(example) for trace in reversed(traces)):
            continue
        traces.append(trace := Trace(example))
        formulas: dict[Size, Size] = dict(zip(variables, trace.sizes, strict=True))
        if found := table.look_up(
            [size if type(size) is int else formulas[size] for size in sizes], gpu
        ):
            bucket, problem = found
            assert bucket.candidate is not None
            family = cast(Planned, FAMILIES[bucket.candidate.family])
            plan = family.plan(bucket.candidate, problem, gpu.sms, all_sms, table.is_steady)
            yield Case(trace, bucket, plan)


def examples_of(variables: Sequence[sympy.Expr]) -> Iterator[Sizes]:
    """Each symbol goes through its range, with the others as in the example, and at 1 and 2."""
    variables = list(map(simplified, variables))
    given = {symbol: size_at(symbol) for symbol in symbols_in(variables)}
    starts = [given, *(dict.fromkeys(given, size) for size in (1, 2) if len(given) > 1)]
    yield [size_at(size) for size in variables]
    for symbol, others in itertools.product(given, starts):
        most = V.graph.sizevars.shape_env.bound_sympy(symbol).upper
        fixed = {x: sympy.Integer(size) for x, size in others.items() if x != symbol}
        along = [size.xreplace(fixed) for size in variables]
        for size in [*(size for size in _TRIED if size < most), *[most] * most.is_Integer]:
            with contextlib.suppress(*UNDEFINED):
                yield [int(x.xreplace({symbol: sympy.Integer(size)})) for x in along]
