"""Keeps an ``mm`` of one row from being turned into a reduction before we see it."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...config.snapshot import is_enabled
from ..fusion.flow import base_of
from ..fusion.gemms import declined_weight
from ..fusion.weights import ByteWeight
from .traced import covered, example


def decompose_unless_ours(
    stock: Any, self: torch.Tensor, input2: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    is_ours = is_enabled() and config.coordinate_descent_tuning and _is_ours(self, input2)
    return NotImplemented if is_ours else stock(self, input2, *args, **kwargs)


def _is_ours(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not statically_known_true(a.shape[0] == 1) or statically_known_true(b.shape[1] == 1):
        return False
    if (problem := covered(example(a), example(b), a.device)) is None:
        return False
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(b, mode.tracer, None)
    if not slot or base_of(slot.proxy.node).op != "call_function":
        return True
    # A reduction takes in any work on a weight, and our kernels only the widening of codes.
    # Autograd would save a GEMM's widened weight.
    narrow = None if torch.is_grad_enabled() else ByteWeight.of(slot.proxy.node)
    return narrow is not None and not declined_weight(problem, narrow)
