"""Keeps an ``mm`` of one row from being turned into a reduction before we see it."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...config.snapshot import current_settings, is_enabled
from ...core.calls import Call
from ...core.layouts import Layout, name_of
from ...core.problem import ALIGNMENT_BYTES
from ...search import generator
from ...system import devices, switches
from ..fusion.flow import base_of
from ..gemm import describe
from ..symbols import UNKNOWN_SIZE


def decompose_unless_ours(
    stock: Any, self: torch.Tensor, input2: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    is_ours = is_enabled() and config.coordinate_descent_tuning and _is_covered(self, input2)
    return NotImplemented if is_ours else stock(self, input2, *args, **kwargs)


def _is_covered(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not statically_known_true(a.shape[0] == 1) or statically_known_true(b.shape[1] == 1):
        return False
    gpu, search = devices.gpu_of(a.device), current_settings().search
    if isinstance(gpu, str) or not describe.is_autotuning() or describe.compile_refusal():
        return False
    if (search.cap == 0 and search.level > 0) or _is_computed(b):
        return False
    call = Call("mm", name_of(a.dtype), allows_tf32=switches.allows_tf32())
    layouts = {"a": _example(a), "b": _example(b)}
    return not (call.refusal(layouts) or generator.refusal(call.problem(layouts), gpu, search))


def _is_computed(weight: torch.Tensor) -> bool:
    """A reduction takes in such work, as the widening of a quantised weight, and a GEMM cannot."""
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(weight, mode.tracer, None)
    return bool(slot) and base_of(slot.proxy.node).op == "call_function"


def _example(tensor: torch.Tensor) -> Layout:
    def value(size: Any) -> int:
        return int(size.node.hint or UNKNOWN_SIZE) if isinstance(size, torch.SymInt) else int(size)

    shape, strides = (tuple(map(value, sizes)) for sizes in (tensor.shape, tensor.stride()))
    is_aligned = value(tensor.storage_offset()) * tensor.element_size() % ALIGNMENT_BYTES == 0
    return Layout(shape, strides, name_of(tensor.dtype), is_aligned)
