"""Turns a candidate and a problem into the arguments of a launch."""

from __future__ import annotations

import ctypes
import struct

from ....build.source import Binary
from ....core.decision import Candidate
from ....core.problem import ALIGNMENT_BYTES, Problem
from ... import driver, operands
from ...family import Launch
from ..arguments import operand_map
from .kernel import THREADS, PersistentKernel

# struct Params in config.cuh: four tensor maps, then these scalars, padded to 64 bytes.
_MAP_BYTES = driver.TENSOR_MAP_BYTES
_SCALARS = struct.Struct("<Q3q2f9i")
PARAMS_BYTES = 640

_BIAS_ALIGNMENT = {"none": 1, "row": 4, "matrix": 4, "strided": 2}


class MainLoop:
    """A loaded kernel, and all of its ``Params`` but the output."""

    def __init__(
        self,
        kernel: PersistentKernel,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
    ) -> None:
        a, b = operands.views(problem)
        clusters = kernel.clusters(problem.widened, driver.sm_count(device, sms))
        blocks = clusters * kernel.cluster_size
        self.kernel = driver.LoadedKernel(
            driver.load_cubin(binary.code, candidate.kernel, device),
            device,
            driver.Geometry(
                (blocks, 1, 1), (kernel.cluster_size, 1, 1), THREADS, kernel.shared_bytes
            ),
            dependent=True,
        )
        rows = kernel.rows_loaded(problem)
        self._a = operand_map(kernel, a, rows, sharers=kernel.cluster_n)
        self._b = operand_map(kernel, b, kernel.tile_n // problem.products, kernel.cluster_m)
        self._scalars = (
            *operands.bias_strides(problem),
            *(problem.alpha, problem.beta),
            *(problem.batch, problem.m, problem.n, problem.k),
            *(a.sizes[2] > 1, b.sizes[2] > 1),
            *(candidate.swizzle, candidate.raster == "along_n"),
            (rows + kernel.tile_n) * kernel.k_bytes,
        )

    def fill(self, params: ctypes.Array[ctypes.c_char], a: int, b: int, bias: int = 0) -> None:
        """Needs a current context."""
        self._a.encode(ctypes.addressof(params), a)
        self._b.encode(ctypes.addressof(params) + _MAP_BYTES, b)
        _SCALARS.pack_into(params, 4 * _MAP_BYTES, bias, *self._scalars)


class CuteLauncher:
    def __init__(
        self,
        kernel: PersistentKernel,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
    ) -> None:
        self._device = device
        self._loop = MainLoop(kernel, candidate, problem, binary, device, sms)
        self._output_maps = [_output_map(problem, 64)]
        if kernel.tile_n % 64:
            self._output_maps.append(_output_map(problem, 16 if kernel.tile_n % 32 else 32))
        self._bias_alignment = _BIAS_ALIGNMENT[kernel.bias]

    def bind(self, *addresses: int) -> Launch | None:
        a, b, bias, out = addresses
        if (a | b | out) % ALIGNMENT_BYTES or bias % self._bias_alignment:
            return None
        params = driver.new_params(PARAMS_BYTES)
        with driver.on_device(self._device):
            self._loop.fill(params, a, b, bias)
            for i, shape in enumerate(self._output_maps, 2):
                shape.encode(ctypes.addressof(params) + i * _MAP_BYTES, out)
        return self._loop.kernel.bind(params)


def _output_map(problem: Problem, columns: int) -> driver.TensorMapShape:
    sizes = (problem.n, problem.m, problem.batch)
    return driver.TensorMapShape(sizes, (problem.n, problem.m * problem.n), (columns, 16, 1))
