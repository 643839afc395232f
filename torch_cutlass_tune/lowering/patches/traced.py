"""What patches that run while a graph is traced need to know of a GEMM."""

from __future__ import annotations

from typing import Any

import torch

from ...config.snapshot import current_settings
from ...core.calls import Call
from ...core.layouts import Layout, name_of
from ...core.problem import ALIGNMENT_BYTES, Problem
from ...search import generator
from ...system import devices, switches
from ..gemm import describe
from ..symbols import UNKNOWN_SIZE


def example(tensor: torch.Tensor) -> Layout:
    """Its layout in the call that is traced. This adds no guard."""

    def value(size: Any) -> int:
        return int(size.node.hint or UNKNOWN_SIZE) if isinstance(size, torch.SymInt) else int(size)

    shape, strides = (tuple(map(value, sizes)) for sizes in (tensor.shape, tensor.stride()))
    is_aligned = value(tensor.storage_offset()) * tensor.element_size() % ALIGNMENT_BYTES == 0
    return Layout(shape, strides, name_of(tensor.dtype), is_aligned)


def covered(a: Layout, b: Layout, device: torch.device) -> Problem | None:
    """The problem of their ``mm``, if this compile would tune it."""
    if not describe.is_autotuning() or describe.compile_refusal():
        return None
    gpu, search = devices.gpu_of(device), current_settings().search
    call, layouts = Call("mm", a.dtype, allows_tf32=switches.allows_tf32()), {"a": a, "b": b}
    if isinstance(gpu, str) or (search.cap == 0 and search.level > 0) or call.refusal(layouts):
        return None
    problem = call.problem(layouts)
    return None if generator.refusal(problem, gpu, search) else problem
