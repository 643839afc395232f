"""Loads a ``LaunchPlan``'s kernels, and makes launches of them for given addresses."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from ..build.source import Binary
from . import driver
from .family import Launch
from .plan import WORKSPACE, LaunchPlan, Pointer

_WORKSPACES_KEPT = 8  # torch's allocator hands the same few blocks out again


class Binder:
    def __init__(self, plan: LaunchPlan, binary: Binary, device: int) -> None:
        self._plan, self._device = plan, device
        self._kernels = [
            driver.LoadedKernel(
                driver.load_cubin(binary.code, symbol, device), device, geometry, dependent=True
            )
            for symbol, geometry in plan.kernels
        ]
        fields = [
            (at, x, None) if isinstance(x, Pointer) else (at, x.start, driver.map_encoder(x))
            for at, x in plan.arguments.fields
        ]
        self._tensors = [field for field in fields if field[1].tensor != WORKSPACE]
        self._in_workspace = [(at, x.offset) for at, x, _ in fields if x.tensor == WORKSPACE]

    def bind(self, *addresses: int) -> Launch | None:
        if any((addresses[x.tensor] + x.offset) % x.alignment for _, x, _ in self._tensors):
            return None
        params = _copy_of(self._plan.arguments.scalars)
        with driver.on_device(self._device):
            for at, pointer, encode in self._tensors:
                address = addresses[pointer.tensor] + pointer.offset
                if encode:
                    encode(ctypes.addressof(params) + at, address)
                else:
                    struct.pack_into("<Q", params, at, address)
        if size := self._plan.workspace_bytes:
            return with_workspace(size, self._device, functools.partial(self._at, params.raw))
        return self._launch_with(params)

    def _at(self, arguments: bytes, workspace: int) -> Launch:
        params = _copy_of(arguments)
        for at, offset in self._in_workspace:
            struct.pack_into("<Q", params, at, workspace + offset)
        return self._launch_with(params)

    def _launch_with(self, params: ctypes.Array[ctypes.c_char]) -> Launch:
        launches = [kernel.bind(params) for kernel in self._kernels]

        def in_turn(stream: int) -> None:
            for launch in launches:
                launch(stream)

        return in_turn if launches[1:] else launches[0]


def _copy_of(arguments: bytes) -> ctypes.Array[ctypes.c_char]:
    params = driver.new_params(len(arguments))
    params.raw = arguments
    return params


def with_workspace(size: int, device: int, launch_at: Callable[[int], Launch]) -> Launch:
    """Gives each launch scratch memory of its own, from the stream or the graph that it joins."""
    card, kept = torch.device("cuda", device), functools.lru_cache(_WORKSPACES_KEPT)(launch_at)

    def launch(stream: int) -> None:
        workspace = torch.empty(size, dtype=torch.uint8, device=card)
        kept(workspace.data_ptr())(stream)

    return launch
