"""The values that narrow operands stand for, by torch's own ops and rounded as in kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.problem import Problem
from ..core.weights import BLOCK, INT4

# In a packed word: for each 8 of K, where the codes of a lane's two neighbours begin.
_NIBBLES = ((0, 16), (4, 20), (8, 24), (12, 28))


def widened(
    problem: Problem, weight: torch.Tensor, groups: Sequence[torch.Tensor], cols: slice
) -> torch.Tensor:
    """Those columns. ``groups`` are its scales and any shifts. All are as in ``Problem.inputs``."""
    if problem.groups and problem.groups.of_a:
        return block_scaled(weight.mT, groups[0].mT, problem.groups.width, cols).mT
    if problem.b_dtype == INT4:
        start, stop, _ = cols.indices(problem.n)
        assert problem.groups is not None
        codes = unpacked(weight[0, start // 8 : -(-stop // 8)], problem.groups.packing)
        values = codes[None, :, start % 8 :][..., : stop - start].float() - 8
    else:
        values = weight[:, :, cols].float()
    if problem.groups:
        of_k = torch.arange(problem.k, device=weight.device) // problem.groups.size
        scales, *shifts = (x[:, of_k, cols].float() for x in groups)
        if problem.groups.has_zero_points:
            values = (values - shifts[0]) * scales
        else:
            values = sum(shifts, values * scales)
    return values.to(getattr(torch, problem.dtype))


def block_scaled(
    codes: torch.Tensor, scales: torch.Tensor, sharers: int, lines: slice
) -> torch.Tensor:
    """Those lines along K of a batch of fp8 matrices, in float32."""
    of_line, of_k = (torch.arange(size, device=codes.device) for size in codes.shape[1:])
    return codes[:, lines].float() * scales[:, of_line[lines] // sharers][:, :, of_k // BLOCK]


def unpacked(words: torch.Tensor, packing: int) -> torch.Tensor:
    """K x N codes, from a row of K words for each 8 columns."""
    tiles, k = words.shape
    places = torch.tensor(_NIBBLES, dtype=torch.int32, device=words.device)
    codes = words.view(tiles, -1, 8, 4, packing, 1, 1) >> places & 15
    # From tile, run, column, lane, word, 8 of K, neighbour.
    return codes.permute(1, 4, 5, 3, 6, 0, 2).reshape(k, 8 * tiles)
