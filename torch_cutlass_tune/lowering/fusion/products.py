"""The GEMMs of a graph, and the ways in which one or two of them can fill a kernel's tile."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...problem import ELEMENT_BYTES
from .aten_ops import dtype_of
from .flow import aten, first_input, is_reshape, is_static, op_of, value_of

_GEMMS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


@dataclass(frozen=True)
class Gemm:
    node: Node
    result: Node
    """``node``, or the slice that takes off the rows with which Inductor has padded it."""
    a: Node
    b: Node
    bias: Node | None
    alpha: float
    beta: float

    @classmethod
    def of(cls, node: Node) -> Gemm | None:
        tensors: list[Any] = [node, *node.args]
        if node.target not in _GEMMS or not all(map(is_static, tensors)):
            return None
        alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
        if not (isinstance(alpha, int | float) and isinstance(beta, int | float)):
            return None
        if {*map(dtype_of, tensors)} not in ({dtype} for dtype in ELEMENT_BYTES):
            return None
        if alpha == 0 or not all(value_of(tensor).numel() for tensor in tensors):
            return None
        _, *bias, a, b = tensors
        return cls(node, _unpadded(node), a, b, bias[0] if bias and beta else None, alpha, beta)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Batch, M and N."""
        batch, m, n = (1, *value_of(self.result).shape)[-3:]
        return batch, m, n

    @property
    def input_key(self) -> object:
        """Equal where two GEMMs multiply the same A, even through separate views or casts."""
        key, node = [], self.a
        while is_reshape(node) or op_of(node) is torch.ops.prims.convert_element_type:
            if not is_static(first_input(node)):
                break
            key.append((dtype_of(node), tuple(value_of(node).shape)))
            node = first_input(node)
        return node, tuple(key), self.shape


@dataclass(frozen=True)
class Products:
    """One GEMM; a gated pair of GEMMs; or one whose weight is a gated pair's, ``stacked``."""

    gemms: tuple[Gemm, ...]
    stacked: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, m, n = self.gemms[0].shape
        return batch, m, n // 2 if self.stacked else n

    @property
    def weights(self) -> list[Node]:
        return [gemm.b for gemm in self.gemms] * (2 if self.stacked else 1)

    def half_taken_by(self, node: Node) -> int | None:
        """Which half of a stacked result's columns it is, if it is one."""
        if not (self.stacked and is_static(node) and node.all_input_nodes):
            return None
        n, view = self.shape[2], first_input(node) if node.target is operator.getitem else node
        if not is_static(view.args[0] if view.args else None):
            return None
        whole, part = value_of(view.args[0]), value_of(node)
        is_cut = op_of(view) in (aten.slice, aten.split, aten.split_with_sizes)
        if not is_cut or whole.shape != (*part.shape[:-1], 2 * n) or part.shape[-1] != n:
            return None
        start = part.storage_offset() - whole.storage_offset()
        return {0: 0, n: 1}.get(int(start)) if part.stride(-1) == whole.stride(-1) == 1 else None

    def halves_joined_by(self, node: Node) -> list[Node]:
        """If it sets two tensors of the output's shape side by side, as a stacked gradient is."""
        parts: Any = node.args[0]
        if op_of(node) is not aten.cat or len(parts) != 2 or not all(map(is_static, parts)):
            return []
        half = (*value_of(node).shape[:-1], self.shape[2])
        is_even = all(value_of(part).shape == half for part in parts)
        is_uncast = all(dtype_of(part) == dtype_of(node) for part in parts)
        return list(parts) if is_even and is_uncast else []


def _unpadded(node: Node) -> Node:
    (user, *others), value = node.users or [node], value_of(node)
    if others or op_of(user) is not aten.slice or not is_static(user) or value.dim() != 2:
        return node
    part = value_of(user)
    is_top = part.storage_offset() == 0 and part.stride() == value.stride()
    return user if is_top and part.shape[1] == value.shape[1] and part.numel() else node
