"""Recognises what a graph does with a product whose columns it has viewed as heads."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ...kernels.cute.epilogue.heads import SIZES
from ..symbols import Size, product, size_of
from .aten_ops import dtype_of
from .flow import (
    SUMS,
    aten,
    first_input,
    is_contiguous,
    is_last_dim,
    is_tensor,
    is_view,
    layout_of,
    offset_of,
    op_of,
    shape_of,
    viewed_by,
)

_SPLITS = (aten.split, aten.split_with_sizes)


def has_heads(node: Node, n: Size) -> bool:
    """Whether its last two dimensions divide ``n`` columns into heads that a kernel can hold."""
    shape = shape_of(node) if is_tensor(node) else ()
    is_divided = len(shape) > 2 and shape[-1] in SIZES and product(shape[-2:]) == n
    is_one_token = len(shape) == 3 and shape[1] == 1  # as (batch, 1, N) is in decoding
    return is_divided and not is_one_token and type(n) is int and is_contiguous(node)


def half_taken(node: Node) -> int | None:
    """Which half of another tensor's last dimension it is, if it is one."""
    if not (is_tensor(node) and is_view(node)):
        return None
    if op_of(node) is not aten.slice and op_of(first_input(node)) not in _SPLITS:
        return None
    if not is_tensor(whole := viewed_by(node)) or not shape_of(node):
        return None
    part, layout = layout_of(node), layout_of(whole)
    if layout.shape != (*part.shape[:-1], 2 * part.shape[-1]):
        return None
    if (step := layout.strides[-1]) != part.strides[-1]:
        return None
    return {0: 0, product((step, part.shape[-1])): 1}.get(
        size_of(offset_of(node) - offset_of(whole))
    )


def halves_joined(node: Node) -> list[Node]:
    """The two tensors that it sets side by side, if they are alike."""
    parts: Any = node.args[0] if op_of(node) is aten.cat else ()
    if len(parts) != 2 or not all(is_tensor(x) and dtype_of(x) == dtype_of(node) for x in parts):
        return []
    is_even = all((*shape_of(x)[:-1], 2 * shape_of(x)[-1]) == shape_of(node) for x in parts)
    return list(parts) if is_even else []


def is_head_sum(node: Node) -> bool:
    """Whether it is a sum or a mean over the last dimension, which it keeps."""
    if node.target not in SUMS or node.kwargs or len(node.args) != 3:
        return False
    is_last = is_last_dim(node.args[1], node)
    return is_last and bool(node.args[2]) and dtype_of(node) == dtype_of(first_input(node))


def before_repeat(node: Node) -> Node:
    """What lies before any clone, expand and unsqueeze, in that order."""
    for op in (aten.clone, aten.expand, aten.unsqueeze):
        node = first_input(node) if op_of(node) is op else node
    return node


def copies_of(node: Node, whole: Node, dim: int) -> int:
    """How often it repeats each entry along ``dim`` of ``whole``, in a new dimension, or 0."""
    source = first_input(node) if op_of(node) is aten.clone else node
    if not (is_tensor(node) and op_of(source) is aten.expand):
        return 0
    if op_of(new := first_input(source)) is not aten.unsqueeze or first_input(new) is not whole:
        return 0
    (shape, own), place = map(shape_of, (node, whole)), dim % len(shape_of(whole)) + 1
    is_inserted = shape[:place] + shape[place + 1 :] == own and shape_of(new)[place] == 1
    count = shape[place]
    return count if is_inserted and type(count) is int and count > 1 else 0
