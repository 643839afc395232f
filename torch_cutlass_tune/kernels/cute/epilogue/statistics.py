"""What the cute kernels need for statistics of whole rows: limits, C++, and a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....core.epilogue import DTYPE_BYTES, MAX_STORES, ROW_OPS, Step, steps_per_row
from ....core.problem import Problem
from ...plan import WORKSPACE, Pointer
from ...structs import POINTER
from .expressions import TYPES, statements

MEMBERS: dict[str, Any] = {"row_totals": POINTER, "row_outputs": (POINTER, MAX_STORES)}

_CLASSES = {"row_sum": "RowSum", "row_max": "RowMax", "row_sum_exp": "RowSumExp"}
_WORDS = {"row_sum": ["row_sum"], "row_max": ["row_max"], "row_sum_exp": ["row_max", "row_sum_exp"]}
_MAX_WORDS = 4  # more would spill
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
    if _words_of_row(problem) > _MAX_WORDS:
        return "the rows have too many statistics"
    return None


def of_rows(texts: tuple[str, ...]) -> list[Step]:
    """Those that a kernel gathers. The first word of a sum of exponentials is the maximum."""
    found = [step for step in map(Step.parse, texts) if step.op in ROW_OPS]
    return [x for x in found if x.op != "row_max" or Step("row_sum_exp", x.args) not in found]


def for_elements(texts: tuple[str, ...]) -> list[Step]:
    """The steps, with a constant for each that must wait for the whole row."""
    per_row = steps_per_row(texts)
    return [_UNUSED if place in per_row else Step.parse(x) for place, x in enumerate(texts)]


def declarations(texts: tuple[str, ...], row_stores: Sequence[tuple[str, int]]) -> str:
    """The members of ``Program`` for statistics."""
    found = of_rows(texts)
    totals = f"using Statistics = Totals<{', '.join(_CLASSES[x.op] for x in found)}>;"
    if not row_stores:
        return totals
    steps = [_UNUSED if x.op in ("product", "side") else x for x in map(Step.parse, texts)]
    words = [Step(op, step.args) for step in found for op in _WORDS[step.op]]
    steps = [Step("side", (), words.index(x)) if x in words else x for x in steps]
    lines = statements(steps, row_stores)
    for place, (dtype, _) in enumerate(row_stores):
        lines.append(
            f"static_cast<{TYPES[dtype]}*>(p.row_outputs[{place}])[row] = results[{place}];"
        )
    return totals + _CONCLUDE.format(count=len(row_stores), statements="\n    ".join(lines))


def words(problem: Problem, tile_columns: int) -> int:
    """How many all tiles leave in the workspace."""
    return problem.batch * problem.m * -(-problem.n // tile_columns) * _words_of_row(problem)


def arguments(problem: Problem, start: int) -> dict[str, object]:
    """The values of ``MEMBERS``, with the words from byte ``start`` of the workspace on."""
    outputs = enumerate(problem.full_epilogue.row_stores, len(problem.inputs()))
    return {
        "row_totals": Pointer(WORKSPACE, start, 8),
        "row_outputs": [Pointer(place, 0, DTYPE_BYTES[dtype]) for place, (dtype, _) in outputs],
    }


def _words_of_row(problem: Problem) -> int:
    return sum(len(_WORDS[step.op]) for step in of_rows(problem.full_epilogue.steps))
