"""Runs Inductor's own code for a fusion, at the sizes that no fused kernel takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.problem import ALIGNMENT_BYTES
from ..system import devices

Compiled = Callable[[list[Any]], object]
"""It takes the symbols' values, the kernel's inputs, and the outputs to fill."""


class Unfused:
    def __init__(self, compiled: Compiled, inputs: int) -> None:
        self._compiled, self._inputs = compiled, inputs
        self._is_warm = False

    def warm_up(self, symbols: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        """Its first run loads and tunes Triton's kernels, which a graph's capture cannot hold.

        The fused kernel then writes the outputs again, so the inputs must stay as they are.
        """
        if not self._is_warm and tensors[-1].numel() and not devices.is_capturing():
            *others, out = tensors
            is_reused = any(x.data_ptr() == out.data_ptr() for x in others)
            self.run(symbols, [*others, torch.empty_like(out) if is_reused else out])

    def run(self, symbols: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        """Inductor's code takes inputs to be aligned, and to lie apart from the outputs."""
        inputs, outputs = tensors[: self._inputs], tensors[self._inputs :]
        reused = outputs[-1].data_ptr()
        inputs = [
            _copy_of(x) if x.data_ptr() % ALIGNMENT_BYTES or x.data_ptr() == reused else x
            for x in inputs
        ]
        self._compiled([*symbols, *inputs, *outputs])
        self._is_warm |= bool(outputs[-1].numel())


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, even those of a broadcast."""
    spans = (
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.as_strided((sum(spans) + 1 if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())
