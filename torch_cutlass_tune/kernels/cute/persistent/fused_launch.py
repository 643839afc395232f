"""The arguments that a fused kernel takes beyond those of its main loop."""

from __future__ import annotations

import ctypes
import struct

from ....build.source import Binary
from ....core.decision import Candidate
from ....core.epilogue import DTYPE_BYTES, STORE_BYTES
from ....core.problem import ALIGNMENT_BYTES, Problem
from ... import driver
from ...family import Launch
from ..arguments import SIDE, operand_map, pack_side, stores, weights
from .fused_kernel import PIECE_ROWS, FusedKernel
from .launch import PARAMS_BYTES, MainLoop


class FusedLauncher:
    """Packs FusedParams in fused.cuh: Params, tensor maps, one SideParams too many, and an int."""

    def __init__(
        self,
        kernel: FusedKernel,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
    ) -> None:
        epilogue = problem.epilogue
        assert epilogue is not None
        self._program, self._device = kernel.program, device
        self._loop = MainLoop(kernel.plain, candidate, problem, binary, device, sms)
        self._sides = list(enumerate(epilogue.sides, 1 + epilogue.products))

        def pieces(dtype: str, batches: int, strides: tuple[int, int]) -> driver.TensorMapShape:
            sizes, box = (problem.n, problem.m, batches), (kernel.piece_cols, PIECE_ROWS, 1)
            return driver.TensorMapShape(sizes, strides, box, STORE_BYTES[dtype])

        self._maps: list[tuple[driver.TensorMapShape, int, int]] = []
        """Each with the place of its tensor among the addresses, and an offset in bytes."""
        for store in stores(problem):
            shape = pieces(store.dtype, problem.batch, (store.pitch, problem.m * store.pitch))
            self._maps.append((shape, store.place, store.offset))
        for place, side in (self._sides[index] for index in kernel.program.staged):
            outer, row, _ = side.strides
            shape = pieces(side.dtype, problem.batch if outer else 1, (row, outer or row))
            self._maps.append((shape, place, side.offset * DTYPE_BYTES[side.dtype]))
        self._second_is_batched = False
        for view, place, offset in weights(problem)[1:]:
            shape = operand_map(kernel.plain, view, kernel.out_n, kernel.plain.cluster_m)
            self._maps.append((shape, place, offset))
            self._second_is_batched = view.sizes[2] > 1

    def bind(self, *addresses: int) -> Launch | None:
        a, b = addresses[:2]
        mapped = [(shape, addresses[place] + offset) for shape, place, offset in self._maps]
        if any(address % ALIGNMENT_BYTES for address in (a, b, *(at for _, at in mapped))):
            return None
        params = driver.new_params(self._program.params_bytes)
        at = PARAMS_BYTES
        with driver.on_device(self._device):
            self._loop.fill(params, a, b)
            for shape, address in mapped:
                shape.encode(ctypes.addressof(params) + at, address)
                at += driver.TENSOR_MAP_BYTES
        for place, side in self._sides:
            pack_side(params, at, side, addresses[place])
            at += SIDE.size
        struct.pack_into("<i", params, at + SIDE.size, self._second_is_batched)
        return self._loop.kernel.bind(params)
