"""What the cute kernels need to run experts: their limits, template arguments and launch values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ...core.epilogue import STORE_BYTES
from ...core.problem import ALIGNMENT_BYTES, ELEMENT_BYTES, Problem
from .. import operands
from ..plan import Pointer, TensorMap
from ..structs import INT, POINTER

MAX_EXPERTS = 512  # as in pipeline.cuh
MAX_PICKED_ROWS = 128

MEMBERS: dict[str, Any] = {
    **dict.fromkeys(("routes", "gather", "lookup", "scatter", "gathered", "scattered"), POINTER),
    **dict.fromkeys(("experts", "gathered_rows", "gathered_pitch"), INT),
}

_MAX_ROWS = 2**30  # a group's end and a tile's row are added in 32 bits


class Form(NamedTuple):
    """What a kernel must know of ``Problem.experts``."""

    routing: str
    gathers: bool
    scatters: bool
    alternates: bool

    @classmethod
    def of(cls, problem: Problem) -> Form | None:
        x = problem.experts
        return cls(x.routing, bool(x.gathers_from), x.scatters, x.alternates) if x else None

    def wrapped(self, config: str) -> str:
        flags = ", ".join(str(flag).lower() for flag in self[1:])
        return f"WithExperts<{config}, Routing::{self.routing.capitalize()}, {flags}>"


def refusal(problem: Problem) -> str | None:
    """For a problem with experts, whose operands TMA can read."""
    experts, (a, b) = problem.experts, operands.views(problem)
    assert experts is not None
    if problem.epilogue is None or problem.groups or problem.is_quantised:
        return "experts are covered in 16 bits, and in fp8 with a scale for each row"
    if experts.routing == "picked":
        is_short = problem.m <= MAX_PICKED_ROWS
        return (
            None if is_short else f"a picked weight is read in place up to {MAX_PICKED_ROWS} rows"
        )
    if max(problem.m, problem.k, experts.gathers_from) > _MAX_ROWS:
        return f"a size is above {_MAX_ROWS}"
    if experts.routing == "depth":
        if a.k_major or b.k_major or problem.products > 1:
            return "groups of K are covered only for one product, in which K is not contiguous"
        return None
    if experts.count > MAX_EXPERTS:
        return f"there are more than {MAX_EXPERTS} experts"
    if not a.k_major:
        return "A is not contiguous along K"
    size = ELEMENT_BYTES[problem.dtype]
    if experts.gathers_from and (problem.k * size % ALIGNMENT_BYTES or a.strides[0] * size >> 31):
        return "rows are gathered only in whole runs of 16 bytes, and up to 2 GiB apart"
    (dtype, _), *others = problem.epilogue.stores
    if experts.scatters and (others or STORE_BYTES[dtype] == 1):
        return "rows are scattered only to one output of at least 16 bits"
    return None


def arguments(problem: Problem) -> dict[str, object]:
    """The values of ``MEMBERS``."""
    if (experts := problem.experts) is None:
        return {}
    values: dict[str, object] = {"experts": experts.count}
    for role, place in problem.indices.items():
        values[role] = Pointer(place, alignment=8 if role == "scatter" else 4)
    if experts.gathers_from:
        pitch = problem.a.strides[1] * ELEMENT_BYTES[problem.dtype]
        values |= {"gathered": Pointer(0), "gathered_pitch": pitch}
        values["gathered_rows"] = experts.gathers_from
    return values | ({"scattered": Pointer(len(problem.inputs()))} if experts.scatters else {})


def from_any_line(matrix: TensorMap) -> TensorMap:
    """Its third coordinate is a line to count from, before which TMA clips."""
    (inner, lines, _), pitch = matrix.sizes, matrix.strides[0]
    return replace(matrix, sizes=(inner, lines, lines + 1), strides=(pitch, pitch))


def up_to_any_line(matrix: TensorMap) -> TensorMap:
    """Its third coordinate is a line to end at, from which on TMA clips.

    So it starts before the matrix does. That suits only stores: a clipped load reads at the start.
    """
    offset = matrix.start.offset - matrix.sizes[1] * matrix.strides[0] * matrix.element_bytes
    return replace(from_any_line(matrix), start=replace(matrix.start, offset=offset))
