"""Which CollectiveBuilder kernels, tile orders and splits are worth trying on a problem."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...core.decision import RASTERS, Candidate, Raster
from ...core.problem import ELEMENT_BYTES, Gpu, Problem
from .. import cost, elements, operands
from ..tiling import Tiling
from .builder import BLACKWELL, HOPPER, BuilderKernel

_ALONE, _TALL, _WIDE = (1, 1), (2, 1), (1, 2)

# Schedule, tile M, N and K, and clusters. Each costs a minute to build, so there are few.
# Stream-K has no clusters, with which it is reported to hang (CUTLASS issue 1801).
_TILES = {
    HOPPER: (
        ("pingpong", 64, 32, 128, (_ALONE,)),
        ("pingpong", 64, 48, 128, (_ALONE,)),
        ("pingpong", 64, 64, 128, (_ALONE, _TALL)),
        ("pingpong", 64, 96, 128, (_ALONE, _TALL)),
        ("pingpong", 64, 128, 64, (_ALONE, _TALL)),
        ("pingpong", 64, 192, 64, (_TALL,)),
        ("pingpong", 64, 256, 64, (_TALL,)),
        ("pingpong", 128, 96, 64, (_TALL,)),
        ("pingpong", 128, 128, 64, (_ALONE, _TALL, _WIDE)),
        ("pingpong", 128, 160, 64, (_TALL,)),
        ("pingpong", 128, 192, 64, (_TALL, _WIDE)),
        ("pingpong", 128, 208, 64, (_TALL,)),
        ("cooperative", 128, 128, 64, (_ALONE,)),
        ("cooperative", 128, 192, 64, (_TALL,)),
        ("cooperative", 128, 256, 64, (_ALONE, _TALL)),
        ("cooperative", 256, 128, 64, (_WIDE,)),
        ("cooperative", 256, 192, 64, (_WIDE,)),
        ("stream_k", 128, 128, 64, (_ALONE,)),
        ("stream_k", 128, 256, 64, (_ALONE,)),
    ),
    BLACKWELL: (
        ("1sm", 64, 128, 64, (_ALONE,)),
        ("1sm", 128, 128, 64, (_ALONE,)),
        ("1sm", 128, 256, 64, (_ALONE,)),
        ("2sm", 128, 128, 64, (_TALL,)),
        ("2sm", 128, 256, 64, (_TALL,)),
    ),
}
_SWAPPED_TILES = {
    HOPPER: (
        ("pingpong", 64, 16, 128, (_ALONE,)),
        ("pingpong", 64, 32, 128, (_ALONE,)),
        ("pingpong", 64, 64, 128, (_ALONE,)),
        ("cooperative", 128, 16, 128, (_ALONE,)),
        ("cooperative", 128, 32, 128, (_ALONE,)),
        ("stream_k", 128, 32, 128, (_ALONE,)),
    ),
    BLACKWELL: (("1sm", 64, 32, 128, (_ALONE,)), ("1sm", 128, 64, 128, (_ALONE,))),
}

# The most that Hopper's epilogue for that kind of bias is known to hold without a spill.
_MAX_ACCUMULATORS = {"none": 208, "row": 192, "column": 192, "matrix": 192, "any": 128}

_SPLITS = (2, 3, 4, 6, 8, 16)
_MIN_STEPS = 8  # tiles of K, below which CUTLASS does not share a tile among blocks
_STAGE_ROOM = 210 * 1024  # about what the epilogue leaves of shared memory
_SMALL_TENSOR_BYTES = 128 * 1024

# Clearing the counters, the lost overlap with the kernel before, and handing on a partial tile.
_STREAM_K_US = 4.0
_HANDOVER_US_PER_ELEMENT = 1.5e-4


def bias_kind(problem: Problem) -> str:
    """The cheapest epilogue in builder_epilogue.cuh for the problem's bias and output."""
    if problem.n % operands.TMA_MULTIPLE:
        return "any"
    if problem.bias is None or not problem.reads_bias:
        return "none"
    batch, row, col = problem.bias_strides
    if (row, col) in ((0, 1), (1, 0)):
        return "row" if col else "column"
    steps = operands.is_stride(row) and (batch == 0 or operands.is_stride(batch))
    return "matrix" if problem.bias.aligned and col == 1 and row >= problem.n and steps else "any"


def covers(problem: Problem, gpu: Gpu) -> bool:
    if gpu.arch not in _TILES or operands.stride_refusal(problem):
        return False
    if gpu.arch == HOPPER:
        return True
    return bias_kind(problem) != "any" and not _has_faulty_tensor_map(problem)


def _has_faulty_tensor_map(problem: Problem) -> bool:
    """Whether TMA would read a small tensor that has gaps, or that batches share.

    On Blackwell, drivers set up the map of such a tensor wrongly, and the kernel sometimes faults
    (triton-lang/triton issue 10442). CUTLASS works around that only from 4.4.
    """
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    tensors = [((batch, m, k), problem.a.strides), ((batch, k, n), problem.b.strides)]
    if bias_kind(problem) == "matrix":  # a vector is read without TMA, and the output is dense
        tensors.append(((batch, m, n), problem.bias_strides))
    limit = _SMALL_TENSOR_BYTES // ELEMENT_BYTES[problem.dtype]
    return any(_span(*tensor) < limit and not _is_dense(*tensor) for tensor in tensors)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    elements_so_far = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != elements_so_far:
            return False
        elements_so_far *= size
    return True


def kernels(problem: Problem, gpu: Gpu) -> Iterator[BuilderKernel]:
    """For this dtype, layout and bias, whatever the sizes."""
    element, layout = elements.label(problem), operands.layout(*operands.views(problem))
    bias = bias_kind(problem)
    for swapped, tiles in ((False, _TILES), (True, _SWAPPED_TILES)):
        for schedule, m, n, k, clusters in tiles[gpu.arch]:
            for cluster_m, cluster_n in clusters:
                tiling = (element, layout, m, n, k, cluster_m, cluster_n, schedule)
                kernel = BuilderKernel(*tiling, swapped, bias, gpu.arch)
                if _is_sound(kernel):
                    yield kernel


def can_run(kernel: Tiling, candidate: Candidate, problem: Problem, gpu: Gpu) -> bool:
    if not isinstance(kernel, BuilderKernel) or kernel not in kernels(problem, gpu):
        return False
    computed = kernel.as_computed(problem)
    if not kernel.grid_fits(candidate.raster, computed):
        return False
    if candidate.split == 1:
        return not kernel.stream_k or _rows_share_a_tile(kernel, computed)
    return candidate.split in _splits(kernel, computed, gpu)


def _is_sound(kernel: BuilderKernel) -> bool:
    if not kernel.k_majors[1] and kernel.tile_n % 32:
        return False  # it would be loaded in slivers
    if kernel.arch != HOPPER:
        return True
    if kernel.bias == "any" and (not kernel.pingpong or kernel.swapped):
        return False  # single elements are stored slowly, so the stores must be hidden
    if kernel.bias == "matrix" and kernel.pingpong and kernel.cluster_size > 1:
        return False  # reported to hang (CUTLASS issue 2152)
    return kernel.accumulators <= _MAX_ACCUMULATORS[kernel.bias]


def estimates(
    kernel: BuilderKernel, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
) -> Iterator[tuple[int, Raster, int, float]]:
    """Swizzle, raster order, split and microseconds, for each way to run it that differs."""
    computed = kernel.as_computed(problem)
    if not kernel.cluster_is_busy(computed) or (kernel.swapped and problem.m > 2 * kernel.tile_n):
        return
    rasters = [raster for raster in RASTERS if kernel.grid_fits(raster, computed)]
    widths = {(s, r): kernel.swizzle(s, computed, gpu.sms) for s in swizzles for r in rasters}
    for asked, raster in kernel.distinct_orders(widths, computed, gpu.sms):
        for split in _splits(kernel, computed, gpu):
            time_us = _time(kernel, widths[asked, raster], raster, split, computed, gpu)
            yield asked, raster, split, time_us


def _splits(kernel: BuilderKernel, problem: Problem, gpu: Gpu) -> Iterator[int]:
    """For a stream-K kernel, 1 shares all the work evenly among the SMs."""
    steps, tiles = -(-problem.k // kernel.tile_k), kernel.items(problem)
    if not kernel.stream_k:
        yield 1
        return
    if steps > _MIN_STEPS and tiles % gpu.sms and _rows_share_a_tile(kernel, problem):
        yield 1
    # Blocks wait for each other, so all of them must fit on the GPU at once.
    yield from (s for s in _SPLITS if tiles * s <= gpu.sms and steps >= s * _MIN_STEPS)


def _rows_share_a_tile(kernel: BuilderKernel, computed: Problem) -> bool:
    """Whether one tile is as tall as all the caller's rows, of all batches.

    An even share cuts K at other places in each tile, so equal rows in different tiles would be
    rounded differently. A fixed split cuts every tile alike, and adds the parts in order.
    """
    along_m, along_n = kernel.grid(computed)
    return computed.batch == 1 and (along_n if kernel.swapped else along_m) == 1


def _time(
    kernel: BuilderKernel, swizzle: int, raster: Raster, split: int, problem: Problem, gpu: Gpu
) -> float:
    if kernel.arch != HOPPER:
        return cost.rough_estimate_us(kernel, 4096, swizzle, raster, problem, gpu)
    stages = _STAGE_ROOM // kernel.stage_bytes
    if not kernel.stream_k:
        return cost.estimate_us(kernel, stages, swizzle, raster, problem, gpu)

    def shared_by(blocks: int) -> float:
        """The blocks that share a tile are as a batch of shallower GEMMs."""
        shallow = replace(problem, batch=problem.batch * blocks, k=-(-problem.k // blocks))
        return cost.estimate_us(kernel, stages, swizzle, raster, shallow, gpu)

    if split > 1:
        time_us, handovers = shared_by(split), split - 1
    else:  # an even share is about as good as the best fixed split
        most = max(1, problem.k // (kernel.tile_k * _MIN_STEPS))
        time_us = min(shared_by(blocks) for blocks in (1, *_SPLITS) if blocks <= most)
        handovers = min(most, -(-gpu.sms // kernel.items(problem)))
    handover_us = kernel.tile_m * kernel.tile_n * _HANDOVER_US_PER_ELEMENT
    return time_us + _STREAM_K_US + handovers * handover_us
