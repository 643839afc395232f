"""Loads a ``LaunchPlan``'s kernel, and makes launches of it for given addresses."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch

from ..build.source import Binary
from . import driver
from .family import Launch
from .plan import LaunchPlan, Pointer

_WORKSPACES_KEPT = 8  # torch's allocator hands the same few blocks out again


class Binder:
    def __init__(self, plan: LaunchPlan, binary: Binary, device: int) -> None:
        self._plan, self._device = plan, device
        function = driver.load_cubin(binary.code, plan.symbol, device)
        self._kernel = driver.LoadedKernel(function, device, plan.geometry, dependent=True)
        self._fields = [
            (at, x, None) if isinstance(x, Pointer) else (at, x.start, driver.map_encoder(x))
            for at, x in plan.arguments.fields
        ]

    def bind(self, *addresses: int) -> Launch | None:
        addresses = (*addresses, 0)  # any workspace will be aligned
        if any((addresses[x.tensor] + x.offset) % x.alignment for _, x, _ in self._fields):
            return None
        if size := self._plan.workspace_bytes:
            tensors = addresses[:-1]
            return with_workspace(size, self._device, lambda at: self._launch_on((*tensors, at)))
        return self._launch_on(addresses)

    def _launch_on(self, addresses: Sequence[int]) -> Launch:
        params = driver.new_params(len(self._plan.arguments.scalars))
        params.raw = self._plan.arguments.scalars
        with driver.on_device(self._device):
            for at, pointer, encode in self._fields:
                address = addresses[pointer.tensor] + pointer.offset
                if encode:
                    encode(ctypes.addressof(params) + at, address)
                else:
                    struct.pack_into("<Q", params, at, address)
        return self._kernel.bind(params)


def with_workspace(size: int, device: int, launch_at: Callable[[int], Launch]) -> Launch:
    """Gives each launch scratch memory of its own, from the stream or the graph that it joins."""
    card, kept = torch.device("cuda", device), functools.lru_cache(_WORKSPACES_KEPT)(launch_at)

    def launch(stream: int) -> None:
        workspace = torch.empty(size, dtype=torch.uint8, device=card)
        kept(workspace.data_ptr())(stream)

    return launch
