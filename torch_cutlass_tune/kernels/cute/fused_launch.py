"""The arguments that a fused kernel takes beyond those of its main loop."""

from __future__ import annotations

import ctypes
import struct

from ...build.source import Binary
from ...decision import Candidate
from ...epilogue import DTYPE_BYTES
from ...problem import ALIGNMENT_BYTES, Problem
from .. import driver, operands
from ..family import Launch
from .fused_kernel import PIECE_ROWS, FusedKernel
from .fused_space import second_product
from .launch import PARAMS_BYTES, MainLoop, operand_map

# struct FusedParams in fused.cuh: Params, tensor maps, one SideParams too many, and an int.
_SIDE = struct.Struct("<Q4q")


class FusedLauncher:
    def __init__(
        self, candidate: Candidate, problem: Problem, binary: Binary, device: int, sms: int | None
    ) -> None:
        epilogue = problem.epilogue
        assert epilogue is not None
        kernel = FusedKernel.parse(candidate.kernel, problem)
        self._program, self._device = kernel.program, device
        self._loop = MainLoop(kernel.plain, candidate, problem, binary, device, sms)
        first_side = 1 + epilogue.products
        self._sides = list(enumerate(epilogue.sides, first_side))

        def pieces(dtype: str, batches: int, strides: tuple[int, int]) -> driver.TensorMapShape:
            sizes, box = (problem.n, problem.m, batches), (kernel.piece_cols, PIECE_ROWS, 1)
            return driver.TensorMapShape(sizes, strides, box, DTYPE_BYTES[dtype])

        self._maps: list[tuple[driver.TensorMapShape, int, int]] = []
        """Each with the place of its tensor among the addresses, and an offset in bytes."""
        for place, output in enumerate(epilogue.outputs, first_side + len(epilogue.sides)):
            pitch = problem.n * len(output.steps)
            shape = pieces(output.dtype, problem.batch, (pitch, problem.m * pitch))
            columns = range(0, pitch, problem.n)
            self._maps += [(shape, place, col * DTYPE_BYTES[output.dtype]) for col in columns]
        for place, side in (self._sides[index] for index in kernel.program.staged):
            outer, row, _ = side.strides
            shape = pieces(side.dtype, problem.batch if outer else 1, (row, outer or row))
            self._maps.append((shape, place, side.offset * DTYPE_BYTES[side.dtype]))
        self._second_is_batched = False
        if second := epilogue.second_b:
            _, view = operands.views(second_product(problem))
            shape = operand_map(view, kernel.out_n, kernel.plain.tile_k, kernel.plain.cluster_m)
            self._maps.append((shape, 2, second.offset * DTYPE_BYTES[second.dtype]))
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
            data = addresses[place] + side.offset * DTYPE_BYTES[side.dtype]
            _SIDE.pack_into(params, at, data, *side.strides, side.period)
            at += _SIDE.size
        struct.pack_into("<i", params, at + _SIDE.size, self._second_is_batched)
        return self._loop.kernel.bind(params)
