"""Takes a large mean out of each row of a residual stream, before a fused kernel stores it.

Such a kernel rounds the stream to 16 bits sooner than Inductor does. A layer norm would magnify
that by the mean over the spread, but it gives the same for a row that is shifted. Any other reader
gets the mean back, so the graph computes the same afterwards, fused or not.
"""

from __future__ import annotations

import operator

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from . import insertion
from .aten_ops import dtype_of
from .flow import (
    Flow,
    arguments_of,
    aten,
    first_input,
    is_contiguous,
    is_fusible,
    is_last_dim,
    is_stored,
    is_tensor,
    may_be_mutated,
    shape_of,
    value_of,
)
from .insertion import CAST
from .rounding import MOMENTS
from .streams import CENTRED, Streams, is_handed_on

_LEAST_MEAN = 1 / 3  # of the standard deviation; with it, rounding costs 5% more


def centre_streams(graph: Graph) -> None:
    """Each sum that may be stored loses the mean that the norm just before it has found."""
    means = [x for x in graph.nodes if _is_mean(x) and dtype_of(x) == "float32"]
    if not means or config.emulate_precision_casts:
        return
    streams = Streams(Flow(graph), to_centre=[*filter(None, map(_sum_after, means))])
    for mean in means:
        total = _sum_after(mean)
        if total and total in streams.storable and (shifted := _shifted_from(total)):
            _shift(total, _source_of(mean), _if_large(total, mean), shifted)


def _sum_after(mean: Node) -> Node | None:
    """The stream's next one, if it can lose that mean."""
    stream = _source_of(mean)
    totals = [x for x in stream.users if x > mean and _adds_to(x, stream)]
    return totals[0] if len(totals) == 1 and not may_be_mutated(mean) else None


def _is_mean(node: Node) -> bool:
    """Of each row, whose dimension it keeps."""
    if node.target is operator.getitem:
        return bool(node.args[1] == 1) and _is_moment(first_input(node))
    return node.target is aten.mean.dim and _is_moment(node)


def _is_moment(node: Node) -> bool:
    if node.target not in MOMENTS or not is_fusible(node):
        return False
    given = arguments_of(node)
    return bool(given.get("keepdim")) and is_last_dim(given.get("dim"), node)


def _moment_of(mean: Node) -> Node:
    return first_input(mean) if mean.target is operator.getitem else mean


def _source_of(mean: Node) -> Node:
    node = first_input(_moment_of(mean))
    return first_input(node) if node.target is CAST else node


def _adds_to(total: Node, stream: Node) -> bool:
    """Whether it adds another tensor to the stream, and keeps its shape."""
    is_sum = total.target is aten.add.Tensor and not total.kwargs
    return is_sum and len(total.all_input_nodes) == 2 and _is_like(total, stream)


def _is_like(node: Node, other: Node) -> bool:
    is_float = is_tensor(node) and dtype_of(node) in ("bfloat16", "float32")
    return (
        is_float and shape_of(node) == shape_of(other) and is_contiguous(node) and is_fusible(node)
    )


def _if_large(user: Node, mean: Node) -> Node:
    """Or else 0. A small mean may be one outlier's, and would swamp the others."""

    def call(
        op: object, *args: object, dtype: torch.dtype = torch.float32, **kwargs: object
    ) -> Node:
        return insertion.call(user, value_of(mean).shape, dtype, op, *args, **kwargs)

    moment = _moment_of(mean)
    found = (x for x in moment.users if x.target is operator.getitem and x.args[1] == 0)
    variance = next((x for x in found if x < user and not may_be_mutated(x)), None)
    variance = variance or call(aten.var.correction, first_input(moment), [-1], keepdim=True)
    square = call(aten.mul.Tensor, call(aten.mul.Tensor, mean, mean), _LEAST_MEAN**-2)
    is_large = call(aten.gt.Tensor, square, variance, dtype=torch.bool)
    options = {"dtype": torch.float32, "device": value_of(mean).device}
    zero = insertion.call(user, (), torch.float32, aten.full.default, [], 0.0, **options)
    return call(aten.where.self, is_large, mean, zero)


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
            follows = is_copy or (len(sources) == 1 and _adds_to(node, sources[0]))
            moves = follows and _is_like(node, first)
        if moves and (_is_mean(node) or not (is_stored(node) or may_be_mutated(node))):
            shifted.add(node)
            waiting.update(node.users)
    return shifted


def _shift(first: Node, stream: Node, by: Node, shifted: set[Node]) -> None:
    for node in sorted(shifted):
        if readers := sorted(x for x in node.users if not _needs_no_mean(x, shifted)):
            restored = _combined(readers[0], aten.add.Tensor, node, by)
            for reader in readers:
                reader.replace_input_with(node, restored)
    centred = _combined(first, aten.sub.Tensor, stream, by)
    centred.meta[CENTRED] = first_input(centred).meta[CENTRED] = True
    first.replace_input_with(stream, centred)


def _needs_no_mean(reader: Node, shifted: set[Node]) -> bool:
    is_difference = reader.target is aten.sub.Tensor and not reader.kwargs
    cancels = is_difference and shifted.issuperset(reader.args)
    return cancels or reader in shifted or _is_moment(reader)


def _combined(user: Node, op: object, node: Node, by: Node) -> Node:
    value = value_of(node)
    wide = insertion.call(user, value.shape, torch.float32, op, node, by)
    return insertion.cast(user, wide, value.dtype)
