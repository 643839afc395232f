"""Turns a swapped candidate and a problem into the arguments of a launch."""

from __future__ import annotations

import ctypes
import struct

from ....build.source import Binary
from ....core.decision import Candidate
from ....core.epilogue import DTYPE_BYTES, MAX_SIDES, MAX_STORES, Input
from ....core.problem import ALIGNMENT_BYTES, Problem
from ... import driver, operands
from ...family import Launch
from ..arguments import SIDE, operand_map, pack_side, stores, weights
from .kernel import SwappedKernel

# struct SwappedParams in swapped_config.cuh.
_STORE = struct.Struct("<Qq")
_SCALARS = struct.Struct("<2f8i")
_SIDES_AT = 3 * driver.TENSOR_MAP_BYTES
_STORES_AT = _SIDES_AT + MAX_SIDES * SIDE.size
_SCALARS_AT = _STORES_AT + MAX_STORES * _STORE.size
_PARAMS_BYTES = 768

_MAX_BLOCKS = 2**30


class SwappedLauncher:
    def __init__(
        self,
        kernel: SwappedKernel,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
    ) -> None:
        usable = driver.sm_count(device, sms)
        split = min(candidate.split, -(-problem.k // kernel.tile_k), usable)
        blocks = usable if usable < driver.sm_count(device) else _MAX_BLOCKS
        clusters = min(kernel.items(problem.widened), blocks // split)
        shared_bytes = kernel.launch_bytes(clusters * split, split, driver.sm_count(device))
        self._device = device
        self._kernel = driver.LoadedKernel(
            driver.load_cubin(binary.code, candidate.kernel, device),
            device,
            driver.Geometry((clusters * split, 1, 1), (split, 1, 1), kernel.threads, shared_bytes),
            dependent=True,
        )

        a, rows = operands.views(problem)[0], kernel.rows_loaded(problem)
        both = weights(problem)
        self._maps = [(operand_map(kernel, a, rows), 0, 0)]
        self._maps += [
            (operand_map(kernel, view, kernel.tile_n // len(both)), place, offset)
            for view, place, offset in both
        ]
        self._sides = list(enumerate(_sides(problem), 1 + len(both)))
        self._stores = stores(problem)
        self._scalars = (
            *(problem.alpha, problem.beta),
            *(problem.batch, problem.m, problem.n, problem.k),
            *(view.sizes[2] > 1 for view in (a, both[0][0], both[-1][0])),
            (rows + kernel.tile_n) * kernel.k_bytes,
        )

    def bind(self, *addresses: int) -> Launch | None:
        mapped = [(shape, addresses[place] + offset) for shape, place, offset in self._maps]
        written = [(addresses[s.place] + s.offset, s.pitch) for s in self._stores]
        starts = [*(at for _, at in mapped), *(at for at, _ in written)]
        if any(at % ALIGNMENT_BYTES for at in starts) or any(
            addresses[place] % DTYPE_BYTES[side.dtype] for place, side in self._sides
        ):
            return None
        params = driver.new_params(_PARAMS_BYTES)
        with driver.on_device(self._device):
            for i, (shape, at) in enumerate(mapped):
                shape.encode(ctypes.addressof(params) + i * driver.TENSOR_MAP_BYTES, at)
        for i, (place, side) in enumerate(self._sides):
            pack_side(params, _SIDES_AT + i * SIDE.size, side, addresses[place])
        for i, store in enumerate(written):
            _STORE.pack_into(params, _STORES_AT + i * _STORE.size, *store)
        _SCALARS.pack_into(params, _SCALARS_AT, *self._scalars)
        return self._kernel.bind(params)


def _sides(problem: Problem) -> tuple[Input, ...]:
    if problem.epilogue:
        return problem.epilogue.sides
    bias = Input(problem.dtype, operands.bias_strides(problem), problem.m)
    return (bias,) if problem.reads_bias else ()
