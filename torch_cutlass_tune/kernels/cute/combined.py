"""What the cute kernels need to run several GEMMs at once: summed along K, or joined along N.

A joined launch's argument is an array with the argument of each part. Each part gets its own
clusters, so beyond the choice of that argument, a kernel runs a part as it would run it alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.epilogue import ROUNDINGS
from ...core.problem import MAX_PARTS, Problem
from ...core.sums import MAX_TERMS
from .. import operands
from ..formula import Formula
from ..plan import Arguments, Pointer, TensorMap
from ..structs import FLOAT, INT, TENSOR_MAP, Struct
from ..tiling import Tiling
from .arguments import operand_map

_MAX_K = 2**30  # with all terms, each rounded up to whole blocks, K is counted in 32 bits


class Combination(NamedTuple):
    """What a kernel must know of ``Problem.joined`` and ``Problem.sum``."""

    parts: int
    terms: int
    is_scaled: bool

    @classmethod
    def of(cls, problem: Problem) -> Combination | None:
        is_scaled = bool(problem.sum and problem.sum.scaled)
        found = cls(1 + len(problem.joined), len(problem.terms), is_scaled)
        return found if problem.is_combined else None

    @property
    def label(self) -> str:
        return "_joined" * (self.parts > 1) + "_summed" * (self.terms > 0)

    @property
    def members(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        if self.parts > 1:
            members |= {"first_cluster": INT, "clusters": INT}
        if self.terms:
            members |= {"scaled_blocks": INT, "term_scale": FLOAT}
            members |= dict.fromkeys(("term_ends", "term_products"), (INT, self.terms))
            members |= dict.fromkeys(("term_a", "term_b"), (TENSOR_MAP, self.terms))
        return members

    def wrapped(self, config: str) -> str:
        return f"Combined<{config}, {str(self.parts > 1).lower()}, {self.terms}>"


def refusal(problem: Problem) -> str | None:
    """For a combined problem, whose first product alone could be run."""
    if problem.epilogue is None or problem.experts:
        return "GEMMs are combined only in a fused kernel, and not those of experts"
    if len(problem.parts) > MAX_PARTS or len(problem.terms) > MAX_TERMS:
        return f"a launch takes up to {MAX_PARTS} products side by side, with {MAX_TERMS} terms"
    if not problem.terms:
        return None
    if problem.dtype not in ROUNDINGS or problem.b_dtype or problem.batch > 1:
        return "products are summed only in 16 bits, and not in batches"
    if problem.widened.k > _MAX_K:
        return f"the terms' K is above {_MAX_K}"
    layout = operands.layout(*operands.views(problem))
    for alone in map(problem.of_term, problem.terms):
        if reason := operands.refusal(alone) or operands.stride_refusal(alone):
            return f"a term cannot be read: {reason}"
        if operands.layout(*operands.views(alone)) != layout:
            return "the terms differ in which operands are row-major"
    return None


def term_arguments(kernel: Tiling, problem: Problem) -> dict[str, object]:
    """The values of the terms' members, for one part."""
    if problem.sum is None:
        return {}
    a, b = [], []
    for place, term in zip(itertools.count(problem.first_term, 2), problem.terms):
        of_a, of_b = operands.views(problem.of_term(term))
        rows, columns = kernel.rows_loaded(problem), kernel.tile_n // problem.products
        a.append(operand_map(kernel, Pointer(place), of_a, rows, kernel.cluster_n))
        b.append(operand_map(kernel, Pointer(place + 1), of_b, columns, kernel.cluster_m))
    ends = [0, *itertools.accumulate(-(-term.k // kernel.tile_k) for term in problem.terms)]
    return {
        "term_a": a,
        "term_b": b,
        "term_ends": [end * kernel.tile_k for end in ends[1:]],
        "term_products": [term.product for term in problem.terms],
        "scaled_blocks": ends[problem.sum.scaled],
        "term_scale": problem.sum.scale,
    }


def clusters_of_parts(kernel: Tiling, problem: Problem, most: int) -> list[int]:
    """At least one each, and together up to ``most``, so that all end in the fewest waves."""
    items = kernel.items_of_parts(problem)
    if len(items) == 1:
        return [max(1, min(items[0], most))]
    most = max(most, len(items))
    # Rounded up, each further part takes less than one cluster too many. The choice is arithmetic,
    # since each branch would be another plan in C++.
    fewest, enough = (-(-sum(items) // room) for room in (most, most - len(items) + 1))
    is_short = sum(-(-own // fewest) for own in items) > most
    return [-(-own // (fewest + is_short * (enough - fewest))) for own in items]


def packed(
    params: Struct, problem: Problem, values: Sequence[Mapping[str, Any]], clusters: Sequence[int]
) -> Arguments:
    """``values`` are each part's, and name its tensors as if it were launched alone."""
    if not problem.joined:
        return params.pack(**values[0])
    reads = len(problem.inputs())
    places = problem.by_parts(range(reads), range(reads, reads + len(problem.outputs())))
    scalars, fields = b"", list[tuple[int, Pointer | TensorMap]]()
    formulas = list[tuple[int, str, Formula]]()
    for part, (_, inputs, outputs) in enumerate(places):
        own = params.pack(
            **values[part], first_cluster=sum(clusters[:part]), clusters=clusters[part]
        )
        fields += [(len(scalars) + at, _moved(x, [*inputs, *outputs])) for at, x in own.fields]
        formulas += [(len(scalars) + at, kind, x) for at, kind, x in own.formulas]
        scalars += own.scalars
    return Arguments(scalars, tuple(fields), tuple(formulas))


def _moved(field: Pointer | TensorMap, places: Sequence[int]) -> Pointer | TensorMap:
    if isinstance(field, Pointer):
        return replace(field, tensor=places[field.tensor])
    return replace(field, start=replace(field.start, tensor=places[field.start.tensor]))
