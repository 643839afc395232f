"""One persistent kernel: its template arguments, the name that spells them out, and its source."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....build.source import Source
from ....core.problem import Problem
from ...elements import ELEMENTS
from ...structs import INT, INT64, POINTER, TENSOR_MAP, UINT64, Struct
from ...tiling import LABEL, Tiling
from .. import source
from ..arguments import SIZES, block_scale_members
from ..combined import Combination
from ..epilogue.expressions import TYPES
from ..source import BARRIER_BYTES, SHARED_LIMIT

THREADS = 384
PIECE_ROWS = 16  # that a warp stores at a time

_MEMBERS = {
    **dict.fromkeys(("a", "b", "out", "out_tail"), TENSOR_MAP),
    "bias": POINTER,
    **dict.fromkeys(("bias_batch_stride", "bias_row_stride", "bias_col_stride"), INT64),
    **SIZES,
    **dict.fromkeys(("a_batched", "b_batched", "swizzle", "raster_along_n"), INT),
    "stage_bytes": INT,  # what TMA delivers per stage: less than a stage holds where A is short
}
_STREAM_K_MEMBERS = {"split": INT, "counters": POINTER, "partial_sums": POINTER, "tag": UINT64}

_STORE_BUFFER_BYTES = 8 * 2048  # one buffer for each consumer warp
_MAX_STORE_BUFFERS = 4
_GROUP_TABLE_BYTES = 2048  # `rows_before`, less the little that fits beside the barriers

STREAM_K = "streamk"
_SCHEDULES = {"cooperative": "Cooperative", "pingpong": "PingPong", STREAM_K: "Cooperative"}
_WHOLE_TILES = ("TileScheduler", "persistent/tile_scheduler.cuh")
_SCHEDULERS = {
    STREAM_K: ("StreamKScheduler", "persistent/stream_k_scheduler.cuh"),
    "rows": ("RowGroupScheduler", "experts/grouped_schedulers.cuh"),
    "depth": ("DepthGroupScheduler", "experts/grouped_schedulers.cuh"),
}

_NAME = re.compile(
    rf"cutlass_tune_cute_sm90_{LABEL}"
    r"_(cooperative|pingpong|streamk)_s(\d{1,2})_bias_(none|row|matrix|strided)",
    re.ASCII,
)


@dataclass(frozen=True)
class PersistentKernel(Tiling):
    stages: int
    bias: str

    @functools.cached_property
    def name(self) -> str:
        return f"cutlass_tune_cute_sm90_{self.label}_s{self.stages}_bias_{self.bias}"

    @classmethod
    def parse(cls, name: str) -> PersistentKernel:
        match = _NAME.fullmatch(name)
        if match is None:
            raise ValueError(f"{name!r} is not the name of a cute kernel")
        element, layout, *sizes, schedule, stages, bias = match.groups()
        m, n, k, cluster_m, cluster_n = map(int, sizes)
        return cls(element, layout, m, n, k, cluster_m, cluster_n, schedule, int(stages), bias)

    @property
    def plain(self) -> PersistentKernel:
        """Itself, so that callers can ask a plain and a fused kernel alike for the main loop."""
        return self

    @property
    def is_stream_k(self) -> bool:
        return self.schedule == STREAM_K

    def as_stream_k(self) -> PersistentKernel:
        return replace(self, schedule=STREAM_K)

    @property
    def members(self) -> dict[str, Any]:
        """The members of the struct that a launch passes to it."""
        stream_k = _STREAM_K_MEMBERS if self.is_stream_k else {}
        return _MEMBERS | stream_k | block_scale_members(self)

    @property
    def params(self) -> Struct:
        return Struct("Params", **self.members)

    @property
    def store_buffers(self) -> int:
        """The shared memory that the stages leave over goes to the epilogue."""
        spare = SHARED_LIMIT - BARRIER_BYTES - self._ring_bytes
        return min(spare // _STORE_BUFFER_BYTES, _MAX_STORE_BUFFERS)

    @property
    def shared_bytes(self) -> int:
        stores = self.store_buffers * _STORE_BUFFER_BYTES
        return self._ring_bytes + stores + BARRIER_BYTES

    @property
    def _ring_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.block_scale_bytes)

    def rows_loaded(self, problem: Problem) -> int:
        """The rows of A's tile that TMA fills.

        It is slow to fill rows beyond the matrix with zeros, so a short A gets a short box. The
        rest of the tile then holds anything, and reaches only output rows that are never stored.
        """
        is_one_box = self.a_k_major and self.cluster_n == 1
        return min(self.tile_m, problem.m) if is_one_box else self.tile_m

    @property
    def config(self) -> str:
        """Its type in config.cuh."""
        arguments = [
            *source.leading_arguments(self),
            *(self.cluster_m, self.cluster_n),
            f"Schedule::{_SCHEDULES[self.schedule]}",
            *(self.stages, self.store_buffers),
            f"BiasKind::{self.bias.capitalize()}",
        ]
        return f"Config<{', '.join(map(str, arguments))}>"

    def source(self) -> Source:
        element = TYPES[ELEMENTS[self.element].a]
        declarations = f"using C = {self.config};\nusing Finish = Epilogue<C, {element}>;"
        return self.source_with(self.name, self.params, "epilogue/epilogue.cuh", [declarations])

    def launch_bytes(self, routing: str | None) -> int:
        """Of shared memory."""
        return self.shared_bytes + _GROUP_TABLE_BYTES * (routing == "rows")

    def source_with(
        self,
        name: str,
        params: Struct,
        epilogue: str,
        declarations: Sequence[str],
        routing: str | None = None,
        combination: Combination | None = None,
    ) -> Source:
        """Each of ``declarations`` gives a part's ``C``, and its ``Finish`` from ``epilogue``."""
        fits = f"sizeof(SharedStorage<C>) <= {self.launch_bytes(routing)} && kThreads == {THREADS}"
        scheduler, header = _SCHEDULERS.get(routing or self.schedule, _WHOLE_TILES)
        headers = [epilogue, "persistent/gemm.cuh", header]
        loop = source.main_loop(self, combination)
        if routing:
            headers, loop = [*headers, "experts/ragged_loop.cuh"], f"RaggedLoop<C, {loop}>"
        function = f"gemm<C, {scheduler}<C>, {loop}, Finish>"
        bodies = [source.Body(f"{x}\nstatic_assert({fits});", function) for x in declarations]
        return source.source(self, name, params, headers, bodies, "kThreads, 1", combination)
