"""A plan that was made from formulas is, at each size, the plan that Python would make."""

import struct
from dataclasses import fields, is_dataclass, replace

import pytest
import sympy

from tests.helpers import H100
from tests.kernels import heads, statistics
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.experts import Experts
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.kernels import FAMILIES, tiling_of
from torch_cutlass_tune.kernels.formula import Formula, Trace
from torch_cutlass_tune.lowering.cpp.cases import cases_of, variables_of
from torch_cutlass_tune.runtime.table import Bucket, Table
from torch_cutlass_tune.search import generator

M = sympy.Symbol("m", integer=True, positive=True)
SIZES = [1, 2, 8, 15, 16, 17, 64, 100, 128, 129, 1000, 1001, 2048, 5000, 70001]


def grouped(m):
    problem = Problem.linear(m, 512, 256)
    return replace(problem, epilogue=problem.full_epilogue, experts=Experts(8, "rows"))


PROBLEMS = {
    "a layer": lambda m: Problem.linear(m, 1024, 4096, bias=True),
    "its weight's gradient": lambda m: Problem.linear(m, 768, 768).gradients()[1],
    "statistics": lambda m: statistics.NORM.problem(m, 1024, 4096),
    "int8": lambda m: statistics.FORMS["before a norm, by int8"].problem(m, 1024, 4096),
    "joined": lambda m: heads.problem_of(
        [heads.Form(64, rotates=False, copies=2)] * 3, m, (16, 4, 4), 512
    ),
    "experts": grouped,
}


def resolved(value, sizes):
    if isinstance(value, Formula):
        return value.at(sizes)
    if is_dataclass(value):
        own = {field.name: resolved(getattr(value, field.name), sizes) for field in fields(value)}
        return replace(value, **own)
    return tuple(resolved(x, sizes) for x in value) if isinstance(value, tuple) else value


def filled(plan):
    scalars = bytearray(plan.arguments.scalars)
    for at, kind, value in plan.arguments.formulas:
        struct.pack_into({"int": "<i", "int64_t": "<q"}[kind], scalars, at, value)
    return replace(plan, arguments=replace(plan.arguments, scalars=bytes(scalars), formulas=()))


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_kind_of_kernel_at_every_size(name):
    problem_at, search = PROBLEMS[name], current_settings().search
    sizes, buckets = problem_at(M).sizes, {}
    for problem in map(problem_at, (16, 1024, 8192)):
        for candidate in generator.rank(problem, H100, search):
            buckets.setdefault(tiling_of(candidate).schedule, Bucket(problem, candidate))
    examples = {m: [int(x.subs(M, m)) for x in variables_of(sizes)] for m in SIZES}
    for bucket in buckets.values():
        table = Table((bucket,), "k" if "gradient" in name else "m", is_steady=True)
        cases = list(cases_of(table, sizes, examples.values(), H100, H100.sms))
        assert 0 < len(cases) < 9
        for m, example in examples.items():
            plans = [filled(resolved(x.plan, example)) for x in cases if x.trace.covers(example)]
            found = table.look_up(problem_at(m).sizes, H100)
            plan = FAMILIES["cute"].plan
            assert plans == ([plan(bucket.candidate, found[1], 132, 132, True)] if found else [])


def test_a_formula_notes_only_the_branches_that_it_decides():
    trace = Trace([40])
    (m,) = trace.sizes
    rows = min(64, -(-m // 16) * 16 + 0)
    assert str(rows) == "((0L - floor_div((0L - s[0]), 16L)) * 16L)"
    assert list(trace.assumed) == [f"({rows} < 64L)"]
    assert [trace.covers([size]) for size in (1, 48, 49)] == [True, True, False]
    with pytest.raises(TypeError):
        hash(m)
