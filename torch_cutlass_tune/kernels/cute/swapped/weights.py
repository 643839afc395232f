"""How a swapped kernel reads a quantised weight: its class in csrc/widening, and its arguments."""

from __future__ import annotations

from dataclasses import dataclass

from ....core.epilogue import Input
from ....core.problem import ALIGNMENT_BYTES, Problem
from ....core.weights import INT4, SHIFT_BYTES
from ... import operands
from ...elements import ELEMENTS
from ...plan import Pointer, TensorMap
from ...structs import TENSOR_MAP
from ...tiling import Tiling
from ..arguments import SIDE
from ..epilogue.expressions import TYPES
from ..epilogue.program import Scaling

MEMBERS = {"scale_maps": (TENSOR_MAP, 2), "scales": (SIDE, 2), "shifts": (SIDE, 2)}

_CODES = {"int8": "Int8", "float8_e4m3fn": "E4M3"}
_TYPES = TYPES | {"int8": "int8_t", "int32": "int32_t", "int64": "int64_t"}
_RUN = 128  # of K in an int4 tile's 512 bytes, and so also their count of words


@dataclass(frozen=True)
class NarrowWeights:
    kernel: Tiling
    scaling: Scaling | None

    @property
    def header(self) -> str:
        return f"widening/{'int4' if self._is_int4 else 'byte'}_weights.cuh"

    @property
    def type(self) -> str:
        elements, scaling = ELEMENTS[self.kernel.element], self.scaling
        element, scales = TYPES[elements.a], "Unscaled"
        if scaling and self._is_int4:
            return f"Int4Weights<{scaling.packing}, {scaling.size}>"
        if scaling:
            kind = "ZeroPoints" if scaling.has_zero_points else "Offsets"
            shifts = f"Shifts::{kind if scaling.shift else 'None'}"
            scale, shift = _TYPES[scaling.scale], _TYPES[scaling.shift or scaling.scale]
            scales = f"GroupScales<{element}, {scaling.size}, {scale}, {shifts}, {shift}>"
        return f"ByteWeights<{element}, {_CODES[elements.b]}, {scales}>"

    @property
    def loaded_bytes(self) -> int:
        """What TMA brings of the weights in one stage."""
        if not self._is_int4:
            return self.kernel.tile_n * self.kernel.tile_k
        return self.kernel.tile_n * (self.kernel.tile_k // 2 + 4 * self._groups)

    def arguments(self, problem: Problem) -> dict[str, object]:
        """The values of ``b`` and of ``MEMBERS``."""
        inputs, groups = problem.inputs(), problem.groups
        columns, count = self.kernel.tile_n // problem.products, problem.products
        starts = [
            Pointer(place, x.offset * (4 if self._is_int4 else 1))
            for place, x in enumerate(inputs[1 : 1 + count], 1)
        ]
        first = 1 + count
        if groups and self._is_int4:
            sizes, box = (_RUN, problem.k // _RUN, problem.n // 8), self.kernel.tile_k // _RUN
            return {
                "b": [
                    TensorMap(x, sizes, (_RUN, problem.k), (_RUN, box, columns // 8), 4, False)
                    for x in starts
                ],
                "scale_maps": [
                    self._scale_map(problem, place, x)
                    for place, x in enumerate(groups.scales, first)
                ],
            }
        products = [problem, *(operands.second_product(problem) for _ in starts[1:])]
        maps = [self._byte_map(*pair, columns) for pair in zip(starts, products, strict=True)]
        tensors = groups.tensors if groups else ()
        sides = [_side(place, x) for place, x in enumerate(tensors, first)]
        return {"b": maps, "scales": sides[:count], "shifts": sides[count:]}

    @property
    def _is_int4(self) -> bool:
        return ELEMENTS[self.kernel.element].b == INT4

    @property
    def _groups(self) -> int:
        """In a stage."""
        return -(-self.kernel.tile_k // self.scaling.size) if self.scaling else 1

    def _byte_map(self, start: Pointer, product: Problem, columns: int) -> TensorMap:
        view, depth = operands.views(product)[1], self.kernel.tile_k
        inner, lines = (depth, columns) if view.k_major else (columns, depth)
        span = next(span for span in (128, 64, 32) if inner % span == 0)
        return TensorMap(start, view.sizes, view.strides, (span, lines, 1), 1)

    def _scale_map(self, problem: Problem, place: int, scales: Input) -> TensorMap:
        """Its elements are a scale and its offset together."""
        assert self.scaling is not None
        start, pitch = Pointer(place, 2 * scales.offset, ALIGNMENT_BYTES), scales.strides[1] // 2
        rows, columns = -(-problem.k // self.scaling.size), self.kernel.tile_n // problem.products
        sizes, box = (problem.n, rows, 1), (columns, self._groups, 1)
        return TensorMap(start, sizes, (pitch, pitch * rows), box, 4, is_swizzled=False)


def _side(place: int, tensor: Input) -> dict[str, object]:
    size, (_, row, col) = SHIFT_BYTES[tensor.dtype], tensor.strides
    return {
        "data": Pointer(place, tensor.offset * size, size),
        "row_stride": row,
        "col_stride": col,
    }
