"""Which values a fused kernel may keep in memory in 16 bits without costing accuracy.

Inductor's own kernels carry every value in float32, whatever its dtype, and round it only to store
it. A fusion must not make other work read a rounded value where it would have had the whole one:
a softmax or a norm can magnify that rounding a hundred times, and float16 can overflow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from ...core.epilogue import ROUNDINGS
from ...core.layouts import name_of
from .aten_ops import constant_of, is_exact_in
from .flow import (
    Flow,
    aten,
    first_input,
    is_fusible,
    is_view,
    op_of,
)
from .streams import Streams, is_handed_on

MOMENTS = (aten.var_mean.correction, aten.var.correction, aten.mean.dim)
"""The ops that give a mean or a variance, as a layer norm takes them."""

_CAST = torch.ops.prims.convert_element_type

# Each element of the result is an element of an input.
_COPIES = {aten.clone, aten.copy, aten.copy_, aten.cat, aten.constant_pad_nd, aten.repeat}
_COPIES |= {aten.index, aten.gather, aten.embedding, aten.slice_scatter, aten.select_scatter}
# The result needs no more bits than the inputs have.
_SELECTIONS = {aten.where, aten.relu, aten.abs, aten.neg, aten.sign, aten.maximum, aten.minimum}
_SELECTIONS |= {aten.clamp, aten.clamp_min, aten.clamp_max, aten.amax, aten.amin}
_SELECTIONS |= {aten.floor, aten.ceil, aten.trunc, aten.round}
_QUANTISING = {_CAST, aten.mul, aten.div, aten.clamp, aten.clamp_min, aten.clamp_max}


class Rounding:
    def __init__(self, flow: Flow) -> None:
        self._flow, self.streams = flow, Streams(flow)
        self._exact_in: dict[Node, set[str]] = {}
        """The 16-bit dtypes that can hold a node's value as Inductor carries it."""
        for node in flow.place:
            self._exact_in[node] = self._dtypes_that_hold(node)

    def is_exact(self, node: Node) -> bool:
        """Whether 16 bits hold it, so that it is the same whoever computes it."""
        return bool(self._exact_in[node])

    def may_read(self, node: Node) -> bool:
        """Whether Inductor may be made to store it, so that a fused kernel can read it."""
        return not self._is_rounded_by_a_store(node) or node in self.streams.storable

    def may_write(self, node: Node, done: Collection[Node]) -> bool:
        """Whether a fused kernel may store it. That kernel's own work is ``done``."""
        if self.may_read(node) and not self._is_magnified(node):
            return True
        readers = [reader for reader in _readers(node) if reader not in done]
        stored_at = min((self._flow.place[r] for r in readers if not is_fusible(r)), default=None)
        return all(
            _only_stores(reader) or (stored_at is not None and self._reloads(reader, stored_at))
            for reader in readers
        )

    def _is_rounded_by_a_store(self, node: Node) -> bool:
        dtype = _dtype(node)
        is_whole = dtype not in ROUNDINGS or dtype in self._exact_in[node]
        return not (is_whole or config.emulate_precision_casts)

    def _is_magnified(self, node: Node) -> bool:
        """Whether a layer norm would magnify its rounding by the mean of its rows.

        In Inductor's own kernel, the norm reads even a stored sum before it is rounded.
        """
        is_at_risk = self._is_rounded_by_a_store(node) and node not in self.streams.centred
        return is_at_risk and _has_moments(node)

    def _reloads(self, reader: Node, stored_at: int) -> bool:
        """Whether Inductor too would read the value from memory, where a kernel has needed it.

        ``stored_at`` is that kernel's place. Work that waits for it cannot share the value's loop.
        """
        if self._flow.last_kernel_before[reader] >= stored_at:
            return True
        return self._flow.place[reader] > stored_at and _sums_rows(reader)

    def _dtypes_that_hold(self, node: Node) -> set[str]:
        op, dtype = op_of(node), _dtype(node)
        if dtype == "bool":
            return set(ROUNDINGS)
        if is_view(node):
            return self._exact_in[first_input(node)]
        if not is_fusible(node) or constant_of(node) is not None:
            return {dtype}
        numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)]
        inputs = [x for x in node.all_input_nodes if not _dtype(x).startswith("int") or op is _CAST]
        common = set(ROUNDINGS).intersection(*(self._exact_in[x] for x in inputs))
        if op is _CAST or op in _COPIES:
            return common
        if op in _SELECTIONS and inputs == node.all_input_nodes:
            return {name for name in common if all(is_exact_in(x, name) for x in numbers)}
        if op in (aten.mul, aten.div) and len(numbers) == 1 and inputs == [node.args[0]]:
            is_power_of_two = abs(math.frexp(numbers[0])[0]) == 0.5
            return common & {"bfloat16"} if is_power_of_two else set()  # it has float32's range
        return set()


def _dtype(node: Node) -> str:
    return name_of(getattr(node.meta.get("val"), "dtype", None))


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _only_stores(reader: Node) -> bool:
    """Whether the value ends in memory, in 16 bits or fewer, with no arithmetic to speak of."""
    if not is_fusible(reader):
        return True
    if op_of(reader) in _QUANTISING:
        return _ends_in_fp8(reader)
    is_copy = op_of(reader) in _COPIES and _dtype(reader) in ROUNDINGS
    return is_copy and all(map(_only_stores, _readers(reader)))


def _ends_in_fp8(node: Node) -> bool:
    """Whether it is only scaled and clamped on its way there, which magnifies no rounding."""
    if op_of(node) not in _QUANTISING:
        return False
    return _dtype(node).startswith("float8") or all(map(_ends_in_fp8, _readers(node)))


def _sums_rows(reader: Node) -> bool:
    """Whether it adds up rows, as a bias's gradient does. Inductor gives that its own kernel."""
    if op_of(reader) is _CAST:
        return all(map(_sums_rows, _readers(reader)))
    dims: Any = reader.args[1] if op_of(reader) is aten.sum and len(reader.args) > 1 else None
    return bool(dims) and not {-1, first_input(reader).meta["val"].dim() - 1} & set(dims)


def _has_moments(node: Node) -> bool:
    return any(
        _has_moments(user) if op_of(user) is _CAST or is_handed_on(user) else user.target in MOMENTS
        for user in node.users
    )
