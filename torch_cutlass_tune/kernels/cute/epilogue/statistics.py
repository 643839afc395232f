"""What the cute kernels need for statistics of whole rows: limits, C++, and a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....core.epilogue import DTYPE_BYTES, MAX_STORES, ROW_OPS, Step, steps_per_row
from ....core.problem import Problem
from ...plan import WORKSPACE, Pointer
from ...structs import POINTER, UINT64
from .. import counters
from .expressions import TYPES, statements

MEMBERS: dict[str, Any] = {
    "tag": UINT64,
    "row_counters": POINTER,
    "row_totals": POINTER,
    "row_outputs": (POINTER, MAX_STORES),
}

_CLASSES = {"row_sum": "RowSum", "row_max": "RowMax", "row_sum_exp": "RowSumExp"}
_WORDS = {"row_sum": 1, "row_max": 1, "row_sum_exp": 2}
_MAX_WORDS = 4  # more would spill
_LEAST_FAN, _LEVELS = 32, 4  # the tiles in a group, and how often groups are grouped
_MAX_N = 2**22
_UNUSED = Step("constant")

_CONCLUDE = """

  CUTLASS_DEVICE static void conclude(const Params& p, size_t row, const float* sides) {{
    float results[{count}];
    {statements}
  }}"""


def refusal(problem: Problem) -> str | None:
    """For a problem with statistics."""
    if problem.experts or problem.heads:
        return "statistics of rows are not covered for experts, or beside work on heads"
    if _words(problem) > _MAX_WORDS or problem.n > _MAX_N:
        return f"the rows have too many statistics, or over {_MAX_N} columns"
    return None


def of_rows(texts: tuple[str, ...]) -> list[Step]:
    return [step for step in map(Step.parse, texts) if step.op in ROW_OPS]


def for_elements(texts: tuple[str, ...]) -> list[Step]:
    """The steps, with a constant for each that must wait for the whole row."""
    per_row = steps_per_row(texts)
    return [_UNUSED if place in per_row else Step.parse(x) for place, x in enumerate(texts)]


def declarations(texts: tuple[str, ...], row_stores: Sequence[tuple[str, int]]) -> str:
    """The members of ``Program`` that row_statistics.cuh needs."""
    found = of_rows(texts)
    totals = f"using Statistics = Totals<{', '.join(_CLASSES[x.op] for x in found)}>;"
    if not row_stores:
        return totals
    steps = [_UNUSED if x.op in ("product", "side") else x for x in map(Step.parse, texts)]
    steps = [Step("side", (), found.index(x)) if x in found else x for x in steps]
    lines = statements(steps, row_stores)
    for place, (dtype, _) in enumerate(row_stores):
        lines.append(
            f"static_cast<{TYPES[dtype]}*>(p.row_outputs[{place}])[row] = results[{place}];"
        )
    return totals + _CONCLUDE.format(count=len(row_stores), statements="\n    ".join(lines))


def workspace_bytes(problem: Problem, tile_columns: int) -> int:
    if not problem.has_statistics:
        return 0
    totals = problem.batch * problem.m * -(-problem.n // tile_columns) * _words(problem) * 4
    return _counter_bytes(problem, tile_columns) + totals


def arguments(problem: Problem, tile_columns: int, start: int = 0) -> dict[str, object]:
    """The values of ``MEMBERS``, with the workspace from byte ``start`` on."""
    if not problem.has_statistics:
        return {}
    outputs = enumerate(problem.full_epilogue.row_stores, len(problem.inputs()))
    return {
        "tag": counters.TAG,
        "row_counters": Pointer(WORKSPACE, start),
        "row_totals": Pointer(WORKSPACE, start + _counter_bytes(problem, tile_columns)),
        "row_outputs": [Pointer(place, 0, DTYPE_BYTES[dtype]) for place, (dtype, _) in outputs],
    }


def _counter_bytes(problem: Problem, tile_columns: int) -> int:
    groups = -(-problem.n // (tile_columns * _LEAST_FAN))
    return problem.batch * problem.m * groups * _LEVELS * counters.BYTES


def _words(problem: Problem) -> int:
    return sum(_WORDS[step.op] for step in of_rows(problem.full_epilogue.steps))
