"""Reads a ``Problem`` off Inductor's IR nodes, and says which compiles we stay out of."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.autotune_process import use_pipelined_autotuning
from torch._inductor.virtualized import V

from ..problem import Operand, Problem
from ..profiler.operands import View

OPS = ("mm", "addmm", "bmm", "baddbmm")


def nodes_by_role(kernel_inputs: Any, op: str) -> dict[str, Any]:
    """The GEMM's inputs, in the order in which torch's op takes them."""
    a, b = kernel_inputs.mat1mat2()
    bias = {"bias": kernel_inputs.nodes()[0]} if op in ("addmm", "baddbmm") else {}
    return {**bias, "a": a, "b": b}


def problem_of(kernel_inputs: Any, op: str) -> Problem:
    """Symbolic sizes appear as their example values."""
    nodes = nodes_by_role(kernel_inputs, op)
    *batch, m, k = map(_hint, nodes["a"].get_size())
    scalars: dict[str, Any] = {}
    if "bias" in nodes:
        scalars = {name: _number(kernel_inputs.get_scalar(name)) for name in ("alpha", "beta")}
    return Problem(
        op,
        str(nodes["a"].get_dtype()).removeprefix("torch."),
        batch[0] if batch else 1,
        m,
        _hint(nodes["b"].get_size()[-1]),
        k,
        _operand(nodes["a"]),
        _operand(nodes["b"]),
        _operand(nodes["bias"]) if "bias" in nodes else None,
        **scalars,
    )


def strides_of(node: Any) -> tuple[int, ...]:
    return tuple(map(_hint, node.get_stride()))


def view_of(node: Any) -> View:
    return View(
        node.get_name(),
        tuple(map(_hint, node.get_size())),
        strides_of(node),
        _hint(node.get_layout().offset),
    )


def refusal(kernel_inputs: Any, op: str) -> str | None:
    """Why this GEMM, or this kind of compile, is left to stock Inductor whatever its layout."""
    if op not in OPS:
        return f"{op} is not covered (only {', '.join(OPS)} are)"
    nodes = nodes_by_role(kernel_inputs, op).values()
    if not all(map(_has_layout, nodes)):
        return "the GEMM is empty"  # Inductor lays out the inputs of any other
    if len({kernel_inputs.out_dtype(), *(node.get_dtype() for node in nodes)}) > 1:
        return "the inputs and the output differ in dtype"
    scalars = map(kernel_inputs.get_scalar, ("alpha", "beta") if len(nodes) == 3 else ())
    if not (all(map(is_static, nodes)) and all(_simplified(x).is_number for x in scalars)):
        return "its shapes are dynamic; compile with dynamic=False to tune each shape"
    return compile_refusal()


def is_static(node: Any) -> bool:
    numbers = (*node.get_size(), *node.get_stride(), node.get_layout().offset)
    return all(_simplified(number).is_number for number in numbers)


def is_autotuning() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm)


def compile_refusal() -> str | None:
    """Why every GEMM of this graph is left to stock Inductor, if that is so."""
    graph: Any = V.graph
    unsupported = {
        "AOTInductor": graph.aot_mode,
        "cpp_wrapper": graph.cpp_wrapper,
        "fx_wrapper": graph.fx_wrapper,
        "pipelined autotuning": use_pipelined_autotuning(),
        "distributed autotuning": config.distributed_max_autotune_gemm,
        "multi_kernel_hints": config.multi_kernel_hints,
    }
    for feature, is_on in unsupported.items():
        if is_on:
            return f"{feature} is not supported"
    if config.deterministic or torch.are_deterministic_algorithms_enabled():
        return "nothing is timed in deterministic mode"
    return None


def freeze_layouts(kernel_inputs: Any) -> None:
    """Until this is done, Inductor may still change the strides that a kernel is chosen for."""
    for node in kernel_inputs.nodes():
        if ir.is_storage_and_layout(node):
            ir.as_storage_and_layout(node, freeze=True)


def _has_layout(node: Any) -> bool:
    return node.maybe_get_stride() is not None


def _operand(node: Any) -> Operand:
    if not _has_layout(node):
        return Operand((0, 0, 0))
    view = view_of(node)
    return Operand.broadcast(view.shape, view.strides, aligned=not ir.is_unaligned(node))


def _simplified(value: Any) -> Any:
    return V.graph.sizevars.simplify(sympy.sympify(int(value) if type(value) is bool else value))


def _hint(value: Any) -> int:
    return int(V.graph.sizevars.optimization_hint(value, fallback=0))


def _number(value: Any) -> float:
    number = _simplified(value)
    return float(number) if number.is_number and not number.has(sympy.I) else float("nan")
