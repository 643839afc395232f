"""A kernel with a generated epilogue: how it reads each side input, its name, and its source."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import astuple, dataclass

from ...build.source import Source
from ...epilogue import DTYPE_BYTES, Input, Step
from ...files import digest
from ...problem import ALIGNMENT_BYTES, Problem
from .. import operands
from .expressions import TYPES, statements
from .kernel import Kernel

PIECE_ROWS = 16
MAX_SLOTS = 8  # as in pipeline.cuh

_MAX_STAGED_BYTES = 8  # per element; further matrices are read element by element
_WARP_BUFFER_BYTES = 2048
_SUFFIX = re.compile(r"_(fused|gated)_[0-9a-f]{8}\Z")

_DECLARATIONS = """\
using C = FusedConfig<{plain}, {arguments}>;

struct Program {{
  using Inputs = Sides<{readers}>;
  using Outputs = Stores<{stores}>;

  CUTLASS_DEVICE static void apply(const float* products, const float* sides, float* results) {{
    {statements}
  }}
}};
using Finish = FusedEpilogue<C, Program>;
static_assert(sizeof(C::Arguments) <= {params_bytes});"""


@dataclass(frozen=True)
class Program:
    """All of an epilogue that is compiled in. Sizes and strides arrive with each launch."""

    steps: tuple[str, ...]
    products: int
    readers: tuple[tuple[str, str], ...]
    """For each side input, its class in sides.cuh and its dtype."""
    stores: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, problem: Problem) -> Program:
        epilogue = problem.epilogue
        assert epilogue is not None
        readers, staged_bytes = [], 0
        for side in epilogue.sides:
            kind = _reader(side, problem)
            staged_bytes += DTYPE_BYTES[side.dtype] * (kind == "Staged")
            is_too_many = kind == "Staged" and staged_bytes > _MAX_STAGED_BYTES
            readers.append(("Strided" if is_too_many else kind, side.dtype))
        return cls(epilogue.steps, epilogue.products, tuple(readers), tuple(epilogue.stores))

    @functools.cached_property
    def suffix(self) -> str:
        return f"_{'gated' if self.products == 2 else 'fused'}_{digest(astuple(self))[:8]}"

    @functools.cached_property
    def statements(self) -> list[str]:
        return statements([Step.parse(step) for step in self.steps], self.stores)

    @property
    def staged(self) -> list[int]:
        """The side inputs that TMA brings."""
        return [index for index, (kind, _) in enumerate(self.readers) if kind == "Staged"]

    @property
    def staged_sizes(self) -> list[int]:
        return [DTYPE_BYTES[self.readers[index][1]] for index in self.staged]

    @property
    def store_sizes(self) -> list[int]:
        return [DTYPE_BYTES[dtype] for dtype, _ in self.stores]

    @property
    def slot_bytes_per_element(self) -> int:
        """Even in floats, so that every slot is aligned for TMA's swizzle of a float piece."""
        widest = max(self.staged_sizes + self.store_sizes)
        return -(-max(sum(self.staged_sizes), sum(self.store_sizes)) // widest) * widest

    @property
    def maps(self) -> int:
        return len(self.stores) + len(self.staged) + self.products - 1

    @property
    def params_bytes(self) -> int:
        """Of FusedParams in fused.cuh."""
        return -(-(640 + 128 * self.maps + 40 * (len(self.readers) + 1) + 4) // 128) * 128


@dataclass(frozen=True)
class FusedKernel:
    plain: Kernel
    """The main loop. In a gated pair, half of its tile's width goes to each product."""
    program: Program

    @property
    def name(self) -> str:
        return self.plain.name.removesuffix("_bias_none") + self.program.suffix

    @staticmethod
    def main_loop(name: str) -> Kernel:
        """Of a fused kernel's name, or of a plain one's."""
        return Kernel.parse(_SUFFIX.sub("_bias_none", name))

    @classmethod
    def parse(cls, name: str, problem: Problem) -> FusedKernel:
        kernel = cls(cls.main_loop(name), Program.of(problem))
        if kernel.name != name or not kernel.piece_cols:
            raise ValueError(f"{name!r} is not the name of a cute kernel for {problem}")
        return kernel

    @property
    def out_n(self) -> int:
        return self.plain.tile_n // self.program.products

    @property
    def piece_cols(self) -> int:
        """The widest pieces for which there are registers and slots enough. 0 if there are none."""
        is_light = self.program.slot_bytes_per_element == 2 and self.plain.accumulators <= 160
        widths = (64, 32, 16) if is_light else (32, 16)
        return next((w for w in widths if self.out_n % w == 0 and self._slots(w) >= 2), 0)

    @property
    def slots(self) -> int:
        return self._slots(self.piece_cols)

    @property
    def pieces(self) -> int:
        """That a warp stores of each tile."""
        return self.plain.accumulators // self.program.products * 2 // self.piece_cols

    def source(self) -> Source:
        program, elements = self.program, PIECE_ROWS * self.piece_cols
        offsets = dict(zip(program.staged, _offsets(program.staged_sizes, elements), strict=True))
        maps = dict(zip(program.staged, itertools.count(len(program.stores)), strict=False))
        readers = [
            f"{kind}Side<C, {index}, {TYPES[dtype]}"
            + (f", {maps[index]}, {offsets[index]}>" if index in maps else ">")
            for index, (kind, dtype) in enumerate(program.readers)
        ]
        stores = [
            f"Store<C, {index}, {TYPES[program.stores[index][0]]}, {offset}>"
            for index, offset in enumerate(_offsets(program.store_sizes, elements))
        ]
        arguments = (
            *(program.products, self.piece_cols, self.slots),
            *(elements * program.slot_bytes_per_element, program.maps, len(readers)),
        )
        declarations = _DECLARATIONS.format(
            plain=self.plain.config,
            arguments=", ".join(map(str, arguments)),
            readers=", ".join(readers),
            stores=", ".join(stores),
            statements="\n    ".join(program.statements),
            params_bytes=program.params_bytes,
        )
        return self.plain.source_with(self.name, "fused.cuh", declarations)

    def _slots(self, piece_cols: int) -> int:
        slot_bytes = PIECE_ROWS * piece_cols * self.program.slot_bytes_per_element
        return min(MAX_SLOTS, self.plain.store_buffers * _WARP_BUFFER_BYTES // slot_bytes)


def _reader(side: Input, problem: Problem) -> str:
    """The cheapest class in sides.cuh that can address it."""
    outer, row, col = side.strides
    if col == 0:
        return "Column"
    if side.period != problem.m:
        return "Strided"
    if row == 0:
        return "Row"
    multiple = ALIGNMENT_BYTES // DTYPE_BYTES[side.dtype]
    suits_tma = (
        side.aligned
        and side.offset % multiple == 0
        and side.dtype != "bool"
        and col == 1
        and row >= problem.n
        and all(operands.is_stride(stride, multiple) for stride in (row, outer or row))
    )
    return "Staged" if suits_tma else "Strided"


def _offsets(sizes: list[int], elements: int) -> list[int]:
    """Where pieces lie in a slot. Floats come first, as they need the greater alignment."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    return [elements * sum(sizes[j] for j in order[: order.index(i)]) for i in range(len(sizes))]
