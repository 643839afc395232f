"""The benchmark's arm for QuACK, the fastest other library that we know of on Hopper."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from ..offline.workloads import GROUPED

OPS = ("linear", GROUPED)

# Tile M, tile N, ping-pong, cluster M and cluster N. Its own tuner would compile 26 or more.
_CONFIGURATIONS = (
    (128, 128, True, 1, 1),
    (128, 192, True, 1, 1),
    (128, 192, True, 1, 2),
    (128, 192, True, 2, 1),
    (128, 256, False, 1, 2),
    (128, 256, False, 2, 1),
)


def arguments(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """It takes the start of each group as well as its end."""
    x, weight, *ends = inputs
    return x, weight.mT, *(torch.nn.functional.pad(own, (1, 0)) for own in ends)


def functions() -> list[Callable[..., Tensor]]:
    """One for each configuration. Each compiles its kernel when it is first called."""
    interface = importlib.import_module("quack.gemm_interface")

    def run(config: object, x: Tensor, weight: Tensor, bounds: Tensor | None = None) -> Tensor:
        out = x.new_empty(len(x), weight.shape[-1])
        interface.gemm_tuned.fn(x, weight, out, cu_seqlens_m=bounds, config=config)
        return out

    return [functools.partial(run, interface.GemmConfig(*own)) for own in _CONFIGURATIONS]
