"""Outputs between guard bands, which show where a kernel wrote and where it did not."""

from __future__ import annotations

import math

import torch

from ..core.problem import Problem

_POISON = 0x7FAB  # a NaN in every output dtype, and not one that arithmetic gives
_ALIGNMENT = 256  # elements, as a fresh allocation has


class GuardedOutputs:
    def __init__(self, problem: Problem, device: torch.device, count: int) -> None:
        self._bits: list[torch.Tensor] = []
        self._bands: list[tuple[torch.Tensor, torch.Tensor]] = []
        pools = [self._add(*output, device, count) for output in problem.outputs()]
        self.tensors = list(zip(*pools, strict=True))
        """For each set, its outputs."""

    def _add(
        self, shape: tuple[int, ...], dtype: str, device: torch.device, count: int
    ) -> list[torch.Tensor]:
        size = math.prod(shape)
        # A tile that runs over the last row starts within one row of the end.
        band = min(2 * shape[-1], 2**22) + 4096
        start = band + -band % _ALIGNMENT
        length = start + size + band
        values = torch.empty(
            count, length + -length % _ALIGNMENT, dtype=getattr(torch, dtype), device=device
        )
        self._bits.append(values.view(torch.int16))
        self._bands.append((values[:, :start], values[:, start + size :]))
        return [row[start : start + size].view(shape) for row in values]

    def poison(self) -> None:
        for bits in self._bits:
            bits.fill_(_POISON)

    def trespass(self) -> str | None:
        for bands in self._bands:
            before, after = (int((band.view(torch.int16) != _POISON).sum()) for band in bands)
            if before or after:
                return f"it wrote {before} elements before the output and {after} after it"
        return None
