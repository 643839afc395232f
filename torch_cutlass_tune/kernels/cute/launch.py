"""Turns a candidate and a problem into the arguments of a launch."""

from __future__ import annotations

import ctypes
import struct

from ...build.source import Binary
from ...decision import Candidate
from ...problem import ALIGNMENT_BYTES, Problem
from .. import driver, operands
from ..family import Launch
from .kernel import THREADS, Kernel

# struct Params in config.cuh: four tensor maps, then these scalars, padded to 64 bytes.
_MAP_BYTES = driver.TENSOR_MAP_BYTES
_SCALARS = struct.Struct("<Q3q2f9i")
_PARAMS_BYTES = 640

_BIAS_ALIGNMENT = {"none": 1, "row": 4, "matrix": 4, "strided": 2}


class CuteLauncher:
    def __init__(
        self, candidate: Candidate, problem: Problem, binary: Binary, device: int, sms: int | None
    ) -> None:
        kernel = Kernel.parse(candidate.kernel)
        a, b = operands.views(problem)
        self._device = device
        blocks = kernel.clusters(problem, driver.sm_count(device, sms)) * kernel.cluster_size
        self._kernel = driver.Kernel(
            driver.load_cubin(binary.code, kernel.name, device),
            device,
            driver.Geometry(
                (blocks, 1, 1), (kernel.cluster_size, 1, 1), THREADS, kernel.shared_bytes
            ),
            dependent=True,
        )
        rows = kernel.rows_loaded(problem)
        self._maps = [
            _operand_map(a, rows, kernel.tile_k, sharers=kernel.cluster_n),
            _operand_map(b, kernel.tile_n, kernel.tile_k, sharers=kernel.cluster_m),
            _output_map(problem, 64),
        ]
        if kernel.tile_n % 64:
            self._maps.append(_output_map(problem, 16 if kernel.tile_n % 32 else 32))
        self._bias_alignment = _BIAS_ALIGNMENT[kernel.bias]
        self._scalars = (
            *operands.bias_strides(problem),
            *(problem.alpha, problem.beta),
            *(problem.batch, problem.m, problem.n, problem.k),
            *(a.sizes[2] > 1, b.sizes[2] > 1),
            *(candidate.swizzle, candidate.raster == "along_n"),
            2 * (rows + kernel.tile_n) * kernel.tile_k,
        )

    def bind(self, a: int, b: int, bias: int, out: int) -> Launch | None:
        if (a | b | out) % ALIGNMENT_BYTES or bias % self._bias_alignment:
            return None
        params = driver.new_params(_PARAMS_BYTES)
        with driver.on_device(self._device):
            for i, (shape, address) in enumerate(zip(self._maps, (a, b, out, out), strict=False)):
                shape.encode(ctypes.addressof(params) + i * _MAP_BYTES, address)
        _SCALARS.pack_into(params, 4 * _MAP_BYTES, bias, *self._scalars)
        return self._kernel.bind(params)


def _operand_map(
    view: operands.OperandView, extent: int, tile_k: int, sharers: int
) -> driver.TensorMapShape:
    """The box is one block's slice of one panel of OperandTile in operand.cuh."""
    span = 64 if view.k_major or extent % 64 == 0 else 32
    lines = extent if view.k_major else tile_k
    return driver.TensorMapShape(view.sizes, view.strides, (span, lines // sharers, 1))


def _output_map(problem: Problem, columns: int) -> driver.TensorMapShape:
    sizes = (problem.n, problem.m, problem.batch)
    return driver.TensorMapShape(sizes, (problem.n, problem.m * problem.n), (columns, 16, 1))
