"""The launch plan of a persistent kernel, plain or fused."""

from __future__ import annotations

from typing import Any

from ....core.decision import Candidate
from ....core.epilogue import STORE_BYTES
from ....core.problem import Problem
from ... import operands
from ...plan import Geometry, LaunchPlan, Pointer, TensorMap
from .. import arguments, combined, experts
from ..epilogue import statistics
from . import grouped
from .fused_kernel import FINISHER, FusedKernel
from .kernel import PIECE_ROWS, THREADS, PersistentKernel
from .stream_k import Cut

_BIAS_ALIGNMENT = {"none": 1, "row": 4, "matrix": 4, "strided": 2}
_FINISHED_ROWS = 8  # by one block, whose warps then share each sector that they read


def plan(
    kernel: PersistentKernel | FusedKernel, candidate: Candidate, problem: Problem, sms: int
) -> LaunchPlan:
    loop, parts = kernel.plain, enumerate(problem.parts)
    values = [_values(kernel, candidate, part, place) for place, part in parts]
    most, workspace_bytes = sms // loop.cluster_size, 0
    if problem.experts:
        clusters = [max(1, min(grouped.most_items(loop, problem), most))]
    elif loop.is_stream_k:
        cut = Cut.of(loop, problem, candidate.split)
        clusters, workspace_bytes = [max(1, min(cut.strips, most))], cut.workspace_bytes
        values[0] |= cut.arguments
    else:
        clusters = combined.clusters_of_parts(loop, problem, most)
    grid, cluster = (sum(clusters) * loop.cluster_size, 1, 1), (loop.cluster_size, 1, 1)
    geometry = Geometry(grid, cluster, THREADS, loop.launch_bytes(problem.routing))
    kernels = [(kernel.name, geometry)]
    if problem.has_statistics:
        values[0] |= statistics.arguments(problem, workspace_bytes)
        workspace_bytes += 4 * statistics.words(problem, loop.tile_n // problem.products)
        blocks = -(-problem.batch * problem.m // _FINISHED_ROWS)
        kernels.append((FINISHER, Geometry((blocks, 1, 1), (1, 1, 1), 32 * _FINISHED_ROWS, 0)))
    packed = combined.packed(kernel.params, problem, values, clusters)
    return LaunchPlan(tuple(kernels), packed, workspace_bytes)


def _values(
    kernel: PersistentKernel | FusedKernel, candidate: Candidate, problem: Problem, place: int
) -> dict[str, Any]:
    """For one part, which has this ``place`` among those that are joined."""
    loop, rows = kernel.plain, kernel.plain.rows_loaded(problem)
    a = arguments.operand_map(loop, Pointer(0), operands.views(problem)[0], rows, loop.cluster_n)
    b, *second_b = arguments.weight_maps(loop, problem, loop.cluster_m)
    if problem.routing == "depth":
        a, b = map(experts.from_any_line, (a, b))
    gathers = "gather" in problem.indices
    values: dict[str, Any] = {
        **arguments.sizes(problem),
        **arguments.block_scales(problem),
        **experts.arguments(problem),
        **combined.term_arguments(loop, problem),
        **({} if gathers else {"a": a}),
        "b": b,
        "a_batched": arguments.is_batched(a),
        "b_batched": arguments.is_batched(b),
        "swizzle": candidate.swizzle,
        "raster_along_n": candidate.raster == "along_n",
        "stage_bytes": ((0 if gathers else rows) + loop.tile_n) * loop.k_bytes,
    }
    for weight in second_b:
        values |= {"second_b": weight, "second_b_batched": arguments.is_batched(weight)}
    if isinstance(kernel, FusedKernel):
        return values | _fused(kernel.of_part(place), problem)
    return values | _plain(loop, problem)


def _plain(kernel: PersistentKernel, problem: Problem) -> dict[str, object]:
    (out,) = arguments.stores(problem)
    names = ("bias_batch_stride", "bias_row_stride", "bias_col_stride")
    values: dict[str, object] = dict(zip(names, problem.bias_strides, strict=True))
    values["out"] = _store_map(out, problem, 64)
    if kernel.tile_n % 64:
        values["out_tail"] = _store_map(out, problem, 16 if kernel.tile_n % 32 else 32)
    if problem.bias:
        values["bias"] = arguments.side_start(problem, 0, _BIAS_ALIGNMENT[kernel.bias])
    return values


def _fused(kernel: FusedKernel, problem: Problem) -> dict[str, object]:
    maps = [_store_map(store, problem, kernel.piece_cols) for store in arguments.stores(problem)]
    if problem.routing == "rows":
        maps = list(map(experts.up_to_any_line, maps))
    for index in kernel.program.staged:
        side = problem.full_epilogue.sides[index]
        outer, row, _ = side.strides
        sizes = (problem.n, problem.m, problem.batch if outer else 1)
        start, box = arguments.side_start(problem, index), (kernel.piece_cols, PIECE_ROWS, 1)
        maps.append(TensorMap(start, sizes, (row, outer or row), box, STORE_BYTES[side.dtype]))
    return {"maps": maps, "sides": arguments.sides(problem), **arguments.copies(problem)}


def _store_map(store: arguments.Store, problem: Problem, columns: int) -> TensorMap:
    sizes, strides = (store.width, problem.m, problem.batch), (store.pitch, problem.m * store.pitch)
    return TensorMap(
        store.start, sizes, strides, (columns, PIECE_ROWS, 1), STORE_BYTES[store.dtype]
    )
