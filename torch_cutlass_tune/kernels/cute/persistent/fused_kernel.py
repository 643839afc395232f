"""A persistent kernel with a generated epilogue: its staging, its name, and its source."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass, replace

from ....build.source import Source
from ....core.problem import Problem
from ...structs import INT, TENSOR_MAP, Struct
from ..arguments import SIDE
from ..epilogue.expressions import TYPES
from ..epilogue.program import SUFFIX, Program
from .kernel import PIECE_ROWS, PersistentKernel

MAX_SLOTS = 8  # as in pipeline.cuh
FINISHER = "rows_of_cutlass_tune"
"""The symbol of the second kernel, for statistics."""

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

  CUTLASS_DEVICE static void summand(const C::Sum* products, const float* sides, float* results) {{
    {summand}
  }}

  {statistics}
}};
using Finish = FusedEpilogue<C, Program>;"""

_FINISHER = f"""\
#include "persistent/finish_rows.cuh"

extern "C" __global__ void {FINISHER}(const __grid_constant__ Params params) {{
  finish_rows<C, Program>(params);
}}
"""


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
        if kernel.name != name or not kernel.can_store:
            raise ValueError(f"{name!r} is not the name of a cute kernel for {problem}")
        return kernel

    def as_stream_k(self) -> FusedKernel:
        return FusedKernel(self.plain.as_stream_k(), self.program)

    @functools.cached_property
    def parts(self) -> tuple[FusedKernel, ...]:
        """One for each of its program's parts."""
        if self.program.others is None:
            return (self,)
        return tuple(FusedKernel(self.plain, part) for part in self.program.parts)

    def of_part(self, place: int) -> FusedKernel:
        return self.parts[place] if self.program.others else self

    @property
    def can_store(self) -> bool:
        has_whole_heads = self.out_n % self.program.column_multiple == 0
        return has_whole_heads and all(part.piece_cols for part in self.parts)

    @property
    def out_n(self) -> int:
        return self.plain.tile_n // self.program.products

    @functools.cached_property
    def piece_cols(self) -> int:
        """The widest pieces for which there are registers and slots enough. 0 if there are none."""
        is_light = self.program.slot_bytes_per_element <= 2 and self.plain.accumulators <= 160
        if heads := self.program.heads:
            is_light &= heads.size >= 64 and not any(heads.widths)
        widths = (64, 32, 16) if is_light and not self.program.row_stores else (32, 16)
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
        program, parts = self.program, self.program.parts
        return Struct(
            "Params",
            **self.plain.members,
            maps=(TENSOR_MAP, max(1, *(len(x.stores) + len(x.staged) for x in parts))),
            **({"second_b": TENSOR_MAP} if program.products == 2 else {}),
            sides=(SIDE, max(len(x.readers) for x in parts) + 1),  # an array cannot be empty
            second_b_batched=INT,
            **program.members,
        )

    def source(self) -> Source:
        program, declarations = self.program, [part._declarations() for part in self.parts]
        forms = program.experts.routing if program.experts else None, program.combination
        header = "epilogue/fused.cuh"
        source = self.plain.source_with(self.name, self.params, header, declarations, *forms)
        return replace(source, text=source.text + _FINISHER) if program.row_stores else source

    def _declarations(self) -> str:
        program, elements = self.program, PIECE_ROWS * self.piece_cols
        offsets = dict(zip(program.staged, _offsets(program.staged_sizes, elements), strict=True))
        maps = dict(zip(program.staged, itertools.count(len(program.stores)), strict=False))
        more = {index: f", {width}" for index, width in enumerate(program.side_widths) if width}
        more |= {index: f", {maps[index]}, {offsets[index]}" for index in maps}
        readers = [
            f"{kind}Side<C, {index}, {TYPES[dtype]}{more.get(index, '')}>"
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
        return _DECLARATIONS.format(
            plain=program.wrapped(self.plain.config),
            arguments=", ".join(map(str, arguments)),
            readers=", ".join(readers),
            stores=", ".join(stores),
            statements="\n    ".join(program.statements),
            statistics=program.statistics,
            summand="\n    ".join(program.summand),
        )

    def _slots(self, piece_cols: int) -> int:
        slot_bytes = PIECE_ROWS * piece_cols * self.program.slot_bytes_per_element
        return min(MAX_SLOTS, self.plain.store_buffers * _WARP_BUFFER_BYTES // slot_bytes)


def _offsets(sizes: list[int], elements: int) -> list[int]:
    """Where pieces lie in a slot. Floats come first, as they need the greater alignment."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    return [elements * sum(sizes[j] for j in order[: order.index(i)]) for i in range(len(sizes))]
