"""The record of further products that a kernel adds to a GEMM's own, in one accumulator."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .epilogue import Resize

MAX_TERMS = 5
"""Enough for the input's gradient through Q, K and V, each with an adapter."""


@dataclass(frozen=True)
class Term:
    """An M x ``k`` matrix times a ``k`` x N one. Both are aligned, and of the GEMM's dtype."""

    k: int
    a: tuple[int, int]
    """The strides of its rows and columns."""
    b: tuple[int, int]
    product: int = 0
    """Which product of a gated pair it is added to."""

    def resized(self, new: Resize) -> Term:
        k, a_row, a_col, b_row, b_col = map(new, (self.k, *self.a, *self.b))
        return Term(k, (a_row, a_col), (b_row, b_col), self.product)


@dataclass(frozen=True)
class Sum:
    terms: tuple[Term, ...]
    scaled: int = 0
    """How many of the first terms are multiplied by ``scale``, as an adapter's product is."""
    scale: float = 1.0

    def resized(self, new: Resize) -> Sum:
        return replace(self, terms=tuple(term.resized(new) for term in self.terms))
