"""The ways in which one or two GEMMs can fill a kernel's tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ...core.layouts import Layout
from ...core.sums import Sum, Term
from ...core.weights import Groups
from ..symbols import Size, product, size_of
from .aten_ops import dtype_of
from .flow import (
    aten,
    is_contiguous,
    is_tensor,
    is_view,
    layout_of,
    numel_of,
    offset_of,
    op_of,
    shape_of,
    viewed_by,
)
from .gemms import GemmNode
from .head_shapes import halves_joined


@dataclass(frozen=True)
class Products:
    """One GEMM; a gated pair of GEMMs; or one whose weight is a gated pair's, ``stacked``."""

    gemms: tuple[GemmNode, ...]
    stacked: bool = False
    alternates: bool = False
    """Whether the halves of a stacked weight are its even and its odd columns."""
    head_frame: tuple[Size, ...] = ()
    """If its epilogue reads across heads: the product's shape as (..., heads, head size)."""
    reduces_rows: bool = False
    """Whether its epilogue may reduce whole rows."""

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        batch, m, n = self.gemms[0].shape
        return batch, m, size_of(n // 2) if self.stacked else n

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def weights(self) -> list[Node]:
        return [gemm.weight.node if gemm.weight else gemm.b for gemm in self._each]

    @property
    def group_tensors(self) -> list[Node]:
        """Any scales of A, each weight's scales, and then each weight's shifts."""
        own = (gemm.weight.tensors for gemm in self._each if gemm.weight)
        return [*self.gemms[0].left[1:], *(x for kind in zip(*own, strict=True) for x in kind)]

    @property
    def term_operands(self) -> list[Node]:
        return [x for _, term in self._terms for x in (term.a, term.b)]

    def sum(self, layouts: Sequence[Layout]) -> Sum | None:
        """Given how ``term_operands`` lie, unless they cannot be read so."""
        additions = [gemm.addition for gemm in self.gemms if gemm.addition]
        scales = {addition.scale for addition in additions if addition.scaled}
        if len(scales) > 1 or not all(layout.aligned for layout in layouts):
            return None
        terms = (
            Term(a.shape[-1], a.as_operand().strides[1:], b.as_operand().strides[1:], place)
            for (place, _), a, b in zip(self._terms, layouts[::2], layouts[1::2], strict=True)
        )
        return Sum(tuple(terms), sum(addition.scaled for addition in additions), *scales)

    @property
    def _terms(self) -> list[tuple[int, GemmNode]]:
        """Each with the place of the product that it is added to, the scaled ones first."""
        scaled, others = [], []
        for place, gemm in enumerate(self.gemms):
            count = gemm.addition.scaled if gemm.addition else 0
            scaled += [(place, term) for term in gemm.terms[:count]]
            others += [(place, term) for term in gemm.terms[count:]]
        return scaled + others

    def matrices(self, layouts: Sequence[Layout]) -> list[Layout | None]:
        """Each product's B, given how ``weights`` lie."""
        pairs = zip(self._each, layouts, strict=True)
        return [gemm.weight.matrix(x) if gemm.weight else x for gemm, x in pairs]

    def groups(self, layouts: Sequence[Layout]) -> Groups | None:
        """Given how ``group_tensors`` lie, unless they cannot be read so."""
        weights = [gemm.weight for gemm in self._each if gemm.weight]
        shared = len(self.gemms[0].left) - 1
        first, *others = (
            weight.groups([*layouts[:shared], *layouts[shared + place :: len(weights)]])
            for place, weight in enumerate(weights)
        )
        if not others:
            return first
        if not (first and (second := others[0]) and first.size == second.size):
            return None
        skipped, rest = divmod(self.shape[2] * self.stacked, first.width)
        if rest != 0:
            return None
        scales, shifts = (
            tuple(replace(x, offset=x.offset + skipped * x.strides[2]) for x in kind)
            for kind in (second.scales, second.shifts)
        )
        return replace(first, scales=first.scales + scales, shifts=first.shifts + shifts)

    @property
    def _each(self) -> tuple[GemmNode, ...]:
        """For each product."""
        return self.gemms * (2 if self.stacked else 1)

    def half_taken_by(self, node: Node) -> int | None:
        """Which half of a stacked result's columns it is, if it is one."""
        if not (self.stacked and is_tensor(node) and is_view(node)):
            return None
        (batch, m, n), whole = self.shape, viewed_by(node)
        if op_of(node) is aten.as_strided or not is_tensor(whole):
            return None
        halves = (numel_of(node), self.numel)
        if not (is_contiguous(whole) and all(numel_of(whole) == 2 * half for half in halves)):
            return None
        found = layout_of(node)
        strides = (product((2, m, n)), 2 * n, 2 if self.alternates else 1)
        wanted = Layout(self.shape, strides, dtype_of(whole), found.aligned)
        if found.as_side(found.shape, batch, m, n) != wanted.as_side(self.shape, batch, m, n):
            return None
        return {0: 0, 1 if self.alternates else n: 1}.get(
            size_of(offset_of(node) - offset_of(whole))
        )

    def is_glu(self, node: Node) -> bool:
        """Whether it is torch's own gate, on the halves of a stacked result."""
        if not self.stacked or self.alternates or node.target is not aten.glu.default:
            return False
        width = self.shape[2]
        return (shape_of(node)[-1], shape_of(node.args[0])[-1]) == (width, 2 * width)

    def halves_joined_by(self, node: Node) -> list[Node]:
        """If it sets two tensors of the output's shape side by side, as a stacked gradient is."""
        parts = [] if self.alternates else halves_joined(node)
        fits = parts and dtype_of(node) != "int32" and shape_of(parts[0])[-1] == self.shape[2]
        return parts if fits else []
