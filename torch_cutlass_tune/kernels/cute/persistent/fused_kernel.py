"""A persistent kernel with a generated epilogue: its staging, its name, and its source."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass

from ....build.source import Source
from ....core.problem import Problem
from ...structs import INT, TENSOR_MAP, Struct
from ..arguments import SIDE
from ..epilogue.expressions import TYPES
from ..epilogue.program import SUFFIX, Program
from .kernel import PIECE_ROWS, PersistentKernel

MAX_SLOTS = 8  # as in pipeline.cuh

_WARP_BUFFER_BYTES = 2048
_SUFFIX = re.compile(rf"{SUFFIX}\Z")

_DECLARATIONS = """\
using C = FusedConfig<{plain}, {arguments}>;

struct Program {{
  using Inputs = Sides<{readers}>;
  using Outputs = Stores<{stores}>;

  CUTLASS_DEVICE static void apply(const C::Sum* products, const float* sides, float* results) {{
    {statements}
  }}
}};
using Finish = FusedEpilogue<C, Program>;"""


@dataclass(frozen=True)
class FusedKernel:
    plain: PersistentKernel
    """The main loop. In a gated pair, half of its tile's width goes to each product."""
    program: Program

    @functools.cached_property
    def name(self) -> str:
        return self.plain.name.removesuffix("_bias_none") + self.program.suffix

    @staticmethod
    def main_loop(name: str) -> PersistentKernel:
        """Of a fused kernel's name, or of a plain one's."""
        return PersistentKernel.parse(_SUFFIX.sub("_bias_none", name))

    @classmethod
    def parse(cls, name: str, problem: Problem) -> FusedKernel:
        kernel = cls(cls.main_loop(name), Program.of(problem))
        if kernel.name != name or not kernel.piece_cols:
            raise ValueError(f"{name!r} is not the name of a cute kernel for {problem}")
        return kernel

    def as_stream_k(self) -> FusedKernel:
        return FusedKernel(self.plain.as_stream_k(), self.program)

    @property
    def out_n(self) -> int:
        return self.plain.tile_n // self.program.products

    @functools.cached_property
    def piece_cols(self) -> int:
        """The widest pieces for which there are registers and slots enough. 0 if there are none."""
        is_light = self.program.slot_bytes_per_element <= 2 and self.plain.accumulators <= 160
        widths = (64, 32, 16) if is_light else (32, 16)
        return next((w for w in widths if self.out_n % w == 0 and self._slots(w) >= 2), 0)

    @functools.cached_property
    def slots(self) -> int:
        return self._slots(self.piece_cols)

    @property
    def pieces(self) -> int:
        """That a warp stores of each tile."""
        return self.plain.accumulators // self.program.products * 2 // self.piece_cols

    @property
    def params(self) -> Struct:
        program = self.program
        return Struct(
            "Params",
            **self.plain.members,
            maps=(TENSOR_MAP, len(program.stores) + len(program.staged)),
            **({"second_b": TENSOR_MAP} if program.products == 2 else {}),
            sides=(SIDE, len(program.readers) + 1),  # an array cannot be empty
            second_b_batched=INT,
            **program.members,
        )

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
            elements * program.slot_bytes_per_element,
        )
        declarations = _DECLARATIONS.format(
            plain=program.wrapped(self.plain.config),
            arguments=", ".join(map(str, arguments)),
            readers=", ".join(readers),
            stores=", ".join(stores),
            statements="\n    ".join(program.statements),
        )
        forms = program.experts.routing if program.experts else None, program.combination
        header = "epilogue/fused.cuh"
        return self.plain.source_with(self.name, self.params, header, declarations, *forms)

    def _slots(self, piece_cols: int) -> int:
        slot_bytes = PIECE_ROWS * piece_cols * self.program.slot_bytes_per_element
        return min(MAX_SLOTS, self.plain.store_buffers * _WARP_BUFFER_BYTES // slot_bytes)


def _offsets(sizes: list[int], elements: int) -> list[int]:
    """Where pieces lie in a slot. Floats come first, as they need the greater alignment."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    return [elements * sum(sizes[j] for j in order[: order.index(i)]) for i in range(len(sizes))]
