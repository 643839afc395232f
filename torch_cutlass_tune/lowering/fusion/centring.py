"""Takes each row's mean out of a residual stream that layer norms read.

Fused kernels store such a stream in 16 bits sooner than Inductor does. A norm would magnify that
rounding by the mean over the spread, but it gives the same for a row that is shifted. Any other
reader gets the mean back, so the graph computes the same afterwards, fused or not.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from . import insertion
from .aten_ops import dtype_of
from .flow import (
    Flow,
    arguments_of,
    aten,
    first_input,
    is_fusible,
    is_stored,
    is_tensor,
    may_be_mutated,
    shape_of,
    value_of,
)
from .insertion import CAST
from .rounding import Rounding, is_handed_on

_MOMENTS = (aten.var_mean.correction, aten.var.correction, aten.mean.dim)


def centre_streams(graph: Graph) -> None:
    means = [x for x in graph.nodes if _is_mean(x) and dtype_of(x) == "float32"]
    if not means:
        return
    rounding, done = Rounding(Flow(graph)), set[Node]()
    for mean in means:
        start = _source_of(mean)
        sums = [x for x in _sums_of(start) if x > mean]
        if not rounding.is_stream(start) or start in done or len(sums) != 1:
            continue
        shifted = _shifted_from(sums[0])
        if any(map(rounding.may_store_stream, shifted)):
            _shift(sums[0], start, mean, shifted)
            done |= shifted


def _is_mean(node: Node) -> bool:
    """Of each row, whose dimension it keeps."""
    if node.target is operator.getitem:
        return bool(node.args[1] == 1) and _is_moment(first_input(node))
    return node.target is aten.mean.dim and _is_moment(node)


def _is_moment(node: Node) -> bool:
    if node.target not in _MOMENTS or not is_fusible(node):
        return False
    given, last = arguments_of(node), len(shape_of(first_input(node))) - 1
    return bool(given.get("keepdim")) and list(given.get("dim") or ()) in ([-1], [last])


def _source_of(mean: Node) -> Node:
    node = first_input(first_input(mean) if mean.target is operator.getitem else mean)
    return first_input(node) if node.target is CAST else node


def _sums_of(node: Node) -> list[Node]:
    """Those that add a tensor to it, and keep its shape."""
    sums = (x for x in node.users if x.target is aten.add.Tensor and not x.kwargs)
    return [x for x in sums if len(x.all_input_nodes) == 2 and _is_like(x, node)]


def _is_like(node: Node, other: Node) -> bool:
    is_float = is_tensor(node) and dtype_of(node) in ("bfloat16", "float32")
    return is_float and shape_of(node) == shape_of(other) and is_fusible(node)


def _shifted_from(first: Node) -> set[Node]:
    """What moves with that sum's rows. It ends where Inductor stores the stream too."""
    shifted, waiting = set[Node](), {first}
    while waiting:
        waiting.remove(node := min(waiting))
        sources = [x for x in node.all_input_nodes if x in shifted]
        if node is first or _is_mean(node):
            moves = True
        elif _is_moment(node):
            waiting.update(node.users)
            continue
        else:
            is_copy = is_tensor(node) and (node.target is CAST or is_handed_on(node))
            follows = is_copy or (len(sources) == 1 and node in _sums_of(sources[0]))
            moves = follows and _is_like(node, first)
        if moves and (_is_mean(node) or not (is_stored(node) or may_be_mutated(node))):
            shifted.add(node)
            waiting.update(node.users)
    return shifted


def _shift(first: Node, start: Node, mean: Node, shifted: set[Node]) -> None:
    for node in sorted(shifted):
        if readers := sorted(x for x in node.users if not _needs_no_mean(x, shifted)):
            restored = _combined(readers[0], aten.add.Tensor, node, mean)
            for reader in readers:
                reader.replace_input_with(node, restored)
    first.replace_input_with(start, _combined(first, aten.sub.Tensor, start, mean))


def _needs_no_mean(reader: Node, shifted: set[Node]) -> bool:
    is_difference = reader.target is aten.sub.Tensor and not reader.kwargs
    cancels = is_difference and shifted.issuperset(reader.args)
    return cancels or reader in shifted or _is_moment(reader)


def _combined(user: Node, op: object, node: Node, mean: Node) -> Node:
    value = value_of(node)
    wide = insertion.call(user, value.shape, torch.float32, op, node, mean)
    return insertion.cast(user, wide, value.dtype)
