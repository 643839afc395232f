"""Has Inductor pad an unaligned GEMM where that clearly pays, and lets us tune it.

Inductor decides by timing an eager copy, though its own copy joins the kernel that writes the
operand. So it can leave a large GEMM unpadded, which then runs on a much slower kernel.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch._inductor.fx_passes import pad_mm

from ...config.snapshot import is_enabled
from ...core.layouts import Layout
from ...kernels.operands import TMA_MULTIPLE
from ...search.shares import busy_us
from .traced import covered, example

_LEAST_US = 20  # of a GEMM: for a shorter one, the copies' launches count too


def pad_if_it_pays(stock: Any, match: Any, mat1: Any, mat2: Any, op: Any, input: Any = None) -> Any:
    may_pad = is_enabled() and mat1.dim() == 2 and pad_mm.can_pad(mat1, mat2, op, input)
    return (may_pad and _pays(mat1, mat2)) or stock(match, mat1, mat2, op, input)


def _pays(*operands: torch.Tensor) -> bool:
    """Whether we take only the padded GEMM, and its copies take less time than its arithmetic."""
    (a, b), device = map(example, operands), operands[0].device
    padded = list(map(_padded, operands))
    problem = covered(padded[0], padded[1], device)
    if problem is None or covered(a, b, device):
        return False
    copied = [new.shape for new, old in zip(padded, (a, b), strict=True) if new != old]
    copied += [(problem.m, problem.n)] * (problem.n != b.shape[1])
    size = operands[0].element_size()
    copies_us = busy_us(0, 2 * size * sum(map(math.prod, copied)))
    return busy_us(size * problem.multiplications, 0) > max(copies_us, _LEAST_US)


def _padded(tensor: torch.Tensor) -> Layout:
    """Inductor pads no symbolic size, and no size of 1."""
    layout = example(tensor)
    rows, columns = shape = tuple(
        size + -size % TMA_MULTIPLE if type(traced) is int and size > 1 else size
        for size, traced in zip(layout.shape, tensor.shape, strict=True)
    )
    if shape == layout.shape:
        return layout
    strides = (1, rows) if layout.strides[0] == 1 else (columns, 1)
    return replace(layout, shape=shape, strides=strides, aligned=True)
