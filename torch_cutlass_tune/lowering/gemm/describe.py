"""Reads a GEMM off Inductor's IR nodes, and says which compiles we stay out of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.autotune_process import use_pipelined_autotuning
from torch._inductor.virtualized import V

from ...config.snapshot import tunes_always
from ...core.calls import OPS, Call, in_launch_order
from ...core.layouts import Layout, name_of
from ...core.problem import ALIGNMENT_BYTES, Problem
from ...profiler.operands import View
from ...system import switches
from ..backends import is_max_autotune
from ..symbols import Values, at, simplified, size_at, size_of


@dataclass(frozen=True)
class LoweredGemm:
    call: Call
    nodes: dict[str, Any]
    """By role, in launch order."""

    @classmethod
    def of(cls, kernel_inputs: Any, op: str, overrides: Mapping[str, Any] | None) -> LoweredGemm:
        """``overrides`` holds the arguments that only the stock choices are handed."""
        a, b = kernel_inputs.mat1mat2()
        nodes, alpha, beta = {"a": a, "b": b}, 1.0, 1.0
        if op in OPS:
            nodes = dict(zip(OPS[op].arguments, kernel_inputs.nodes(), strict=False))
        if op in ("addmm", "baddbmm"):
            alpha, beta = (_number(kernel_inputs.get_scalar(name)) for name in ("alpha", "beta"))
        fast_accum = any(
            given.get("use_fast_accum") or given.get("USE_FAST_ACCUM")
            for given in (overrides or {}).values()
        )
        out_dtype = name_of(kernel_inputs.out_dtype())
        call = Call(op, out_dtype, alpha, beta, fast_accum, switches.allows_tf32())
        return cls(call, {role: nodes[role] for role in in_launch_order(nodes)})

    @property
    def is_static(self) -> bool:
        return all(map(is_static, self.nodes.values()))

    def problem(self, values: Values | None = None) -> Problem:
        return self.call.problem(self.layouts(values))

    def views(self, values: Values | None = None) -> list[View]:
        return [view_of(node, values) for node in self.nodes.values()]

    def symbolic_views(self) -> list[View]:
        return list(map(_symbolic_view, self.nodes.values()))

    def symbolic_problem(self) -> Problem:
        return self.call.problem(self._symbolic_layouts())

    def _symbolic_layouts(self) -> dict[str, Layout]:
        pairs = zip(self.layouts().items(), self.symbolic_views(), strict=True)
        return {
            role: replace(x, shape=view.shape, strides=view.strides) for (role, x), view in pairs
        }

    def refusal(self) -> str | None:
        """Why this GEMM, or this kind of compile, is left to stock Inductor whatever its layout."""
        if not all(map(_has_layout, self.nodes.values())):
            is_empty = any(size_at(node.get_numel()) == 0 for node in self.nodes.values())
            return "the GEMM is empty" if is_empty else "Inductor has not yet laid out an input"
        return self.call.refusal(self._symbolic_layouts()) or compile_refusal()

    def freeze_layouts(self) -> None:
        """Until this is done, Inductor may still change the strides that a kernel is chosen for."""
        for node in self.nodes.values():
            if ir.is_storage_and_layout(node):
                ir.as_storage_and_layout(node, freeze=True)

    def layouts(self, values: Values | None = None) -> dict[str, Layout]:
        return {role: _layout_of(node, values) for role, node in self.nodes.items()}


def strides_of(node: Any) -> tuple[int, ...]:
    return tuple(map(size_at, node.get_stride()))


def view_of(node: Any, values: Values | None = None) -> View:
    return _symbolic_view(node).resized(at(values))


def _symbolic_view(node: Any) -> View:
    shape, strides, offset = node.get_size(), node.get_stride(), node.get_layout().offset
    view = View(node.get_name(), shape, strides, offset, name_of(node.get_dtype()))
    return view.resized(lambda size: size_of(simplified(size)))


def is_static(node: Any) -> bool:
    if not _has_layout(node):
        return False
    numbers = (*node.get_size(), *node.get_stride(), node.get_layout().offset)
    return all(simplified(number).is_number for number in numbers)


def is_autotuning() -> bool:
    return is_max_autotune() or tunes_always()


def compile_refusal() -> str | None:
    """Why every GEMM of this graph is left to stock Inductor, if that is so.

    Before there is a graph, the settings have to tell.
    """
    graph: Any = V.graph
    unsupported = {
        "a graph of constants, which runs once,": getattr(graph, "is_const_graph", False),
        "fx_wrapper": getattr(graph, "fx_wrapper", config.fx_wrapper),
        "pipelined autotuning": use_pipelined_autotuning(),
        "distributed autotuning": config.distributed_max_autotune_gemm,
        "multi_kernel_hints": config.multi_kernel_hints,
    }
    for feature, is_on in unsupported.items():
        if is_on:
            return f"{feature} is not supported"
    return None


def is_aligned(node: Any) -> bool:
    """Whether a tensor of static layout can be expected on a 16-byte boundary. Calls check it.

    Inductor doubts every result of an op that took an unaligned tensor, and it counts any on the
    CPU as such, a random generator's state for one. The traced result knows better.
    """
    if not ir.is_unaligned(node):
        return True
    buffer = V.graph.try_get_buffer(node.get_name())
    origin = None if buffer is None else buffer.get_origin_node()
    traced = origin and origin.meta.get("val")
    if config.assume_unaligned_fallback_output or not isinstance(traced, torch.Tensor):
        return False
    offsets = (
        traced.storage_offset() * traced.itemsize,
        view_of(node).offset * node.get_dtype().itemsize,
    )
    return all(type(offset) is int and offset % ALIGNMENT_BYTES == 0 for offset in offsets)


def _has_layout(node: Any) -> bool:
    return node.maybe_get_stride() is not None


def _layout_of(node: Any, values: Values | None) -> Layout:
    dtype = node.get_dtype()
    if not _has_layout(node):
        shape = tuple(map(size_at, node.get_size()))
        return Layout(shape, (0,) * len(shape), name_of(dtype), aligned=True)
    view = view_of(node, values)
    if is_static(node):
        aligned = is_aligned(node)
    else:  # each call checks it
        aligned = view.offset * dtype.itemsize % ALIGNMENT_BYTES == 0
    return Layout(view.shape, view.strides, name_of(dtype), aligned)


def _number(value: Any) -> float:
    number = simplified(value)
    return float(number) if number.is_number and not number.has(sympy.I) else float("nan")
