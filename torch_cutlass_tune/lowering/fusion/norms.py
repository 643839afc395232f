"""Lets the GEMMs after an RMS norm of few rows apply its factor for each row.

``(h * r * g) @ w`` is ``((h * g) @ w) * r``. The kernel that makes ``h`` can also write ``h * g``
and ``r``, so the norm then needs no pass of its own. Here the factor is only moved to the end of
the norm, so the graph computes the same afterwards, fused or not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from ..symbols import size_at
from . import insertion
from .aten_ops import dtype_of
from .flow import (
    IN_GEMM,
    SUMS,
    Flow,
    aten,
    base_of,
    erase_unused,
    first_input,
    is_contiguous,
    is_fusible,
    is_reshape,
    is_tensor,
    may_be_mutated,
    numel_of,
    shape_of,
    value_of,
)
from .gemms import GemmNode
from .insertion import CAST
from .streams import FEW_ROWS
from .sums import summed_among

_DTYPES = ("bfloat16", "float32")  # float16 might not hold a value before its norm


class _Norm(NamedTuple):
    scaling: Node
    """The product of the next two."""
    rows: Node
    factor: Node
    readers: list[GemmNode]


def defer_factors(graph: Graph, gemms: Sequence[GemmNode]) -> None:
    """Moves each norm's factor to just before its GEMMs, provided that some norm follows a GEMM.

    Norms that follow no GEMM are then moved too, so that their readers share the others' contests.
    """
    by_node = {gemm.node: gemm for gemm in gemms}
    roots = graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    norms = [norm for factor in roots for norm in _norms_with(factor, by_node)]
    if not norms or config.emulate_precision_casts:
        return
    flow = Flow(graph)
    summed, places = summed_among(gemms, flow), {flow.place[node] for node in by_node}
    norms = [norm for norm in norms if _suits(norm, flow, summed)]
    if any(flow.last_kernel_before[norm.factor] in places for norm in norms):
        for norm in {norm.readers[0].node: norm for norm in norms}.values():  # one for each A
            _move(norm)


def _norms_with(factor: Node, gemms: dict[Node, GemmNode]) -> Iterator[_Norm]:
    if not is_tensor(factor) or dtype_of(factor) != "float32" or not is_contiguous(factor):
        return
    if not _is_from_a_sum(factor) or may_be_mutated(factor):
        return
    for scaling in factor.users:
        others = [x for x in scaling.all_input_nodes if x is not factor]
        if scaling.target is not aten.mul.Tensor or len(others) != 1:
            continue
        shape = shape_of(scaling)
        has_rows = shape_of(others[0]) == shape and shape_of(factor) == (*shape[:-1], 1)
        is_centred = others[0].target is aten.sub.Tensor  # by a mean, which comes too late
        if has_rows and not is_centred and (readers := _gemms_after(scaling, gemms)):
            yield _Norm(scaling, others[0], factor, readers)


def _is_from_a_sum(node: Node) -> bool:
    """By work on that sum or mean alone."""
    while len(node.all_input_nodes) == 1 and node.target not in SUMS and is_fusible(node):
        node = first_input(node)
    return node.target in SUMS


def _gemms_after(scaling: Node, gemms: dict[Node, GemmNode]) -> list[GemmNode]:
    """The GEMMs whose A it becomes by casts, views and more factors, if nothing else reads it."""
    linear, readers, waiting = {scaling}, list[GemmNode](), set(scaling.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if sum(x in linear for x in node.args if isinstance(x, Node)) != 1:
            return []
        if (gemm := gemms.get(node)) and gemm.a in linear and len(shape_of(gemm.a)) == 2:
            readers.append(gemm)
        elif is_reshape(node) or (node.target in (CAST, aten.mul.Tensor) and is_tensor(node)):
            linear.add(node)
            waiting.update(node.users)
        else:
            return []
    sizes = numel_of(scaling), shape_of(scaling)[-1]
    is_sound = all(
        dtype_of(x) in _DTYPES and shape_of(x) and (numel_of(x), shape_of(x)[-1]) == sizes
        for x in linear
    )
    return readers if is_sound and not any(map(may_be_mutated, linear)) else []


def _suits(norm: _Norm, flow: Flow, summed: Collection[Node]) -> bool:
    readers = norm.readers
    if len({base_of(gemm.a) for gemm in readers}) > 1 or any(x.node in summed for x in readers):
        return False
    is_near = all(flow.stretch[gemm.node] == flow.stretch[norm.factor] for gemm in readers)
    return is_near and size_at(readers[0].problem.m) <= FEW_ROWS


def _move(norm: _Norm) -> None:
    scaling, first = norm.scaling, norm.readers[0]
    scaling.target, scaling.args = CAST, (norm.rows, value_of(scaling).dtype)
    a, user = value_of(first.a), first.node
    column = (a.shape[0], 1)
    sizes = insertion.sizes(user, column)
    factor = insertion.call(user, column, torch.float32, aten.reshape.default, norm.factor, sizes)
    scaled = insertion.call(user, a.shape, torch.float32, aten.mul.Tensor, first.a, factor)
    scaled.meta[IN_GEMM] = True
    narrow = insertion.cast(user, scaled, a.dtype)
    for gemm in norm.readers:
        gemm.node.replace_input_with(gemm.a, narrow)
    erase_unused(gemm.a for gemm in norm.readers)
