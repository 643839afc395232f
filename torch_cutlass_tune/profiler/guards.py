"""Outputs between guard bands, which show where a kernel wrote and where it did not."""

from __future__ import annotations

import math

import torch

from ..problem import Problem

_POISON = 0x7FAB  # a NaN in bfloat16 and in float16, and not one that arithmetic gives
_ALIGNMENT = 256  # elements, as a fresh allocation has


class GuardedOutputs:
    def __init__(self, problem: Problem, device: torch.device, count: int) -> None:
        shape, _ = problem.views()["out"]
        size = math.prod(shape)
        # A tile that runs over the last row starts within one row of the end.
        band = min(2 * problem.n, 2**22) + 4096
        start = band + -band % _ALIGNMENT
        length = start + size + band
        self._bits = torch.empty(
            count, length + -length % _ALIGNMENT, dtype=torch.int16, device=device
        )
        self._bands = self._bits[:, :start], self._bits[:, start + size :]
        values = self._bits.view(getattr(torch, problem.dtype))
        self.tensors = [row[start : start + size].view(shape) for row in values]

    def poison(self) -> None:
        self._bits.fill_(_POISON)

    def trespass(self) -> str | None:
        before, after = (int((band != _POISON).sum()) for band in self._bands)
        if before or after:
            return f"it wrote {before} elements before the output and {after} after it"
        return None
