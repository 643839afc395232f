"""The kernel of swapped.cuh: its template arguments, its name, and its source."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ....build.source import Source
from ....core.epilogue import MAX_SIDES, MAX_STORES
from ....core.problem import Problem
from ...elements import ELEMENTS
from ...structs import INT, INT64, POINTER, TENSOR_MAP, UINT64, Struct
from ...tiling import LABEL, Tiling
from .. import counters, source
from ..arguments import SIDE, SIZES, block_scale_members
from ..epilogue import statistics
from ..epilogue.expressions import TYPES
from ..epilogue.program import SUFFIX, Program
from ..source import Body
from . import weights

SCHEDULE = "swapped"

_MEMBERS: dict[str, Any] = {
    "a": TENSOR_MAP,
    "b": (TENSOR_MAP, 2),
    "sides": (SIDE, MAX_SIDES),
    "stores": (Struct("StoreParams", data=POINTER, pitch=INT64), MAX_STORES),
    **SIZES,
    "a_batched": INT,
    "b_batched": (INT, 2),
    "stage_bytes": INT,  # less than a stage holds where A is short
    "is_steady": INT,  # no kernel that may still run writes the weights
}

_SM_SHARED_BYTES = 228 * 1024
_DRIVER_SHARED_BYTES = 1024  # for each block

_NAME = re.compile(
    rf"cutlass_tune_cute_sm90_{LABEL}_{SCHEDULE}_s(\d{{1,2}})(_bias_(?:none|row|strided)|{SUFFIX})",
    re.ASCII,
)

_DECLARATIONS = """\
using C = {config};

struct Program {{
  using Inputs = Types<{inputs}>;
  using Outputs = Types<{outputs}>;

  CUTLASS_DEVICE static void apply(const Params& p, const C::Sum* products,
                                   const float* sides, float* results) {{
    {statements}
  }}

  CUTLASS_DEVICE static void summand(const C::Sum* products, const float* sides, float* results) {{
    {summand}
  }}

  {statistics}
}};
static_assert(sizeof(SwappedStorage<C>) <= {shared_bytes} && C::kConsumers + 32 == {threads});"""

_BIAS_READERS = {"_bias_none": [], "_bias_row": ["Row"], "_bias_strided": ["Strided"]}
_PLAIN = (
    "results[0] = p.alpha * products[0];",
    "results[0] = fmaf(p.beta, sides[0], p.alpha * products[0]);",
)
_SPREADS = dict.fromkeys(("Staged", "Strided", "Repeated"), "Any")  # the others keep their names


def reachable(slots: int, split: int) -> int:
    """A cluster lies within one group of 16 or 18 SMs, so a large one leaves some of them idle."""
    return slots if split <= 2 else int(slots * 0.88)


@dataclass(frozen=True)
class SwappedKernel(Tiling):
    stages: int
    suffix: str
    """Names the epilogue."""
    program: Program | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return f"cutlass_tune_cute_sm90_{self.label}_s{self.stages}{self.suffix}"

    @classmethod
    def parse(cls, name: str) -> SwappedKernel | None:
        """Without its program."""
        if (match := _NAME.fullmatch(name)) is None:
            return None
        element, layout, *sizes, stages, suffix = match.groups()
        m, n, k, cluster_m, cluster_n = map(int, sizes)
        return cls(element, layout, m, n, k, cluster_m, cluster_n, SCHEDULE, int(stages), suffix)

    def with_epilogue_of(self, problem: Problem) -> SwappedKernel:
        if problem.epilogue is None:
            kind = "strided" if problem.bias_strides[1] else "row"
            return replace(self, suffix=f"_bias_{kind if problem.reads_bias else 'none'}")
        program = Program.of(problem)
        return replace(self, suffix=program.suffix, program=program)

    @property
    def narrow(self) -> weights.NarrowWeights | None:
        if not ELEMENTS[self.element].widens:
            return None
        return weights.NarrowWeights(self, self.program.scaling if self.program else None)

    @property
    def params(self) -> Struct:
        more: dict[str, Any] = weights.MEMBERS if self.narrow else block_scale_members(self)
        if self.program and self.program.row_stores:
            more = more | {"tag": UINT64, "row_counters": POINTER}
        return Struct(
            "Params", **_MEMBERS, **more, **(self.program.members if self.program else {})
        )

    @property
    def weight_bytes(self) -> int:
        """What TMA brings of the weights in one stage."""
        return narrow.loaded_bytes if (narrow := self.narrow) else self.tile_n * self.k_bytes

    @property
    def stage_bytes(self) -> int:
        return self.tile_m * self.k_bytes + self.weight_bytes + -self.weight_bytes % 1024

    @property
    def threads(self) -> int:
        return self.tile_n // 64 * 128 + 32

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.block_scale_bytes) + source.BARRIER_BYTES

    @property
    def blocks_per_sm(self) -> int:
        """With two, the next kernel can start and fetch its weights while this one runs."""
        return min(2, _SM_SHARED_BYTES // (self.shared_bytes + _DRIVER_SHARED_BYTES))

    def blocks_per_sm_in(self, blocks: int, split: int, sms: int) -> int:
        """A grid of about one block for each SM is kept to that.

        Otherwise a chain of launches can drop, at a random point, into a state that is 9% slower
        and stays so. Such a kernel may win a runoff by 1% and then lose by far more.
        """
        return 1 if sms / 2 < blocks <= reachable(sms, split) else self.blocks_per_sm

    def launch_bytes(self, blocks: int, split: int, sms: int) -> int:
        """Of shared memory: with more than half of an SM's, no second block fits."""
        is_alone = self.blocks_per_sm_in(blocks, split, sms) == 1
        return max(self.shared_bytes, _SM_SHARED_BYTES // 2 * is_alone)

    def can_reduce(self, problem: Problem) -> bool:
        """A row's totals are gathered within a warp, from 4 columns for each of its threads."""
        columns = self.tile_n // problem.products
        is_countable = problem.n <= columns * counters.MAX_COUNT
        return not problem.has_statistics or (128 % columns == 0 and is_countable)

    def rows_loaded(self, problem: Problem) -> int:
        """As in the persistent kernel."""
        return min(self.tile_m, problem.m) if self.a_k_major else self.tile_m

    def source(self) -> Source:
        bodies = list(map(self._body, self.program.parts if self.program else [None]))
        headers = [f"swapped/{x}.cuh" for x in ("swapped", "cluster_scheduler", "swapped_epilogue")]
        headers += [self.narrow.header] if self.narrow else []
        bounds = f"{self.threads}, {self.blocks_per_sm}"
        combination = self.program.combination if self.program else None
        return source.source(self, self.name, self.params, headers, bodies, bounds, combination)

    def _body(self, program: Program | None) -> Body:
        if program:
            inputs = [
                (*x, width) for x, width in zip(program.readers, program.side_widths, strict=True)
            ]
            outputs = [dtype for dtype, _ in program.stores]
            statements, products = program.statements, program.products
        elif self.suffix in _BIAS_READERS:
            outputs = [ELEMENTS[self.element].a]
            inputs = [(kind, outputs[0], 0) for kind in _BIAS_READERS[self.suffix]]
            statements, products = [_PLAIN[len(inputs)]], 1
        else:
            raise ValueError(f"{self.name!r} cannot be built without its problem")
        arguments = [*source.leading_arguments(self, swapped=True), self.stages, products]
        arguments.append(self.narrow.type if self.narrow else "PlainWeights")
        config = f"SwappedConfig<{', '.join(map(str, arguments))}>"
        sides = (f"Side<{TYPES[t]}, Spread::{_SPREADS.get(x, x)}, {n}>" for x, t, n in inputs)
        declarations = _DECLARATIONS.format(
            config=program.wrapped(config) if program else config,
            inputs=", ".join(sides),
            outputs=", ".join(TYPES[dtype] for dtype in outputs),
            statements="\n    ".join(statements),
            summand="\n    ".join(program.summand if program else []),
            statistics=program.statistics if program else statistics.declarations((), ()),
            shared_bytes=self.shared_bytes,
            threads=self.threads,
        )
        loop = source.main_loop(self, program.combination if program else None)
        function = f"swapped_gemm<C, ClusterScheduler<C>, {loop}, SwappedEpilogue<C, Program>>"
        return Body(declarations, function)
