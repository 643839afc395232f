"""Predicts a candidate's time well enough to rank it, without building it.

A block advances one step of K, 128 bytes deep, at the pace of its slowest resource. The whole GEMM
also cannot outrun memory, or the card's power limit, under which idle SMs lend their share to busy
ones. The constants are fitted to exhaustive sweeps; docs/how-it-works.md has the method.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.decision import Raster
from ..core.epilogue import DTYPE_BYTES, STORE_BYTES, Epilogue
from ..core.problem import ELEMENT_BYTES, Gpu, Problem
from .tiling import Tiling


@dataclass(frozen=True)
class Rates:
    """Times are in nanoseconds. A line is the 128 bytes of one row of a tile in one step."""

    mma_cycle: float = 0.679
    line_into_sm: float = 1.17
    line_from_l2: float = 0.00468
    line_beyond_edge: float = 0.426
    load_latency: float = 539
    stage_handover: float = 1.23
    stored_element: float = 0.0401
    launch: float = 2440
    cluster_launch: float = 375
    dram_byte: float = 0.0003
    power_per_cycle: float = 0.536
    power_per_line: float = 0.0317
    power_per_dram_byte: float = 7.76e-06
    last_stores: float = 2
    """In ping-pong, the time after the last main loop, as a multiple of a tile's stores."""


RATES = Rates()


def estimate_us(
    kernel: Tiling,
    stages: int,
    swizzle: int,
    raster: Raster,
    problem: Problem,
    gpu: Gpu,
    rates: Rates = RATES,
    items: int | None = None,
) -> float:
    """For a persistent TMA kernel on Hopper. Ragged groups or parts may have more ``items``."""
    items = items or kernel.items(problem)
    clusters = max(1, min(items, gpu.sms // kernel.cluster_size))
    waves = -(-items // clusters)
    steps = -(-problem.k // kernel.tile_k) * kernel.k_bytes // 128

    rows = kernel.rows_loaded(problem)
    lines = rows / kernel.cluster_n + kernel.tile_n / kernel.cluster_m  # that one block requests
    # A narrow wgmma waits for its operands from shared memory, not for the tensor cores.
    cycles = kernel.tile_m / 64 * max(2 * kernel.tile_n, 64 + kernel.tile_n)
    step = slowest(
        cycles * rates.mma_cycle + rates.stage_handover * 128 / kernel.k_bytes,
        (rows + kernel.tile_n) * rates.line_into_sm,
        lines * clusters * kernel.cluster_size * rates.line_from_l2,
        rates.load_latency * 128 / (kernel.k_bytes * (stages - 1)),
    )
    # Blocks on a ragged edge are slower, and the busiest block meets one at least once.
    edge_step = slowest(step, lines + _lines_beyond_edge(kernel, problem) * rates.line_beyond_edge)
    main_loops = steps * ((waves - 1) * step + edge_step)

    epilogue = kernel.tile_m * kernel.tile_n * rates.stored_element
    if kernel.pingpong:  # half as many threads store a tile, but all but the last are hidden
        busiest = max(main_loops + rates.last_stores * epilogue, (waves + 1) * epilogue)
    else:
        busiest = main_loops + waves * epilogue

    dram = _dram_bytes(kernel, swizzle, raster, problem, gpu)
    steps_per_sm = items * kernel.cluster_size * steps / gpu.sms
    power = steps_per_sm * (cycles * rates.power_per_cycle + lines * rates.power_per_line)
    total = slowest(busiest, dram * rates.dram_byte, power + dram * rates.power_per_dram_byte)
    return (rates.launch + (kernel.cluster_size - 1) * rates.cluster_launch + total) / 1000


def rough_estimate_us(
    kernel: Tiling, fmas_per_cycle: int, swizzle: int, raster: Raster, problem: Problem, gpu: Gpu
) -> float:
    """For other kernels. Its rates are not fitted, and only put tiles in a sensible order."""
    blocks_per_sm = -(-kernel.items(problem) // kernel.clusters(problem, gpu.sms))
    lines = kernel.tile_m / kernel.cluster_n + kernel.tile_n / kernel.cluster_m
    outputs = kernel.tile_m * kernel.tile_n
    step_cycles = slowest(64 * outputs / fmas_per_cycle, 4 * lines)  # L2 gives 32 bytes a cycle
    cycles = blocks_per_sm * (-(-problem.k // 64) * step_cycles + outputs / 16)
    dram = _dram_bytes(kernel, swizzle, raster, problem, gpu)
    return (RATES.launch + slowest(cycles * RATES.mma_cycle, dram * RATES.dram_byte)) / 1000


def slowest(*times: float) -> float:
    """A soft maximum: resources that are nearly as slow still get in each other's way."""
    return float(sum([time**6 for time in times]) ** (1 / 6))


def _lines_beyond_edge(kernel: Tiling, problem: Problem) -> float:
    """The most lines that one block has to fill with zeros."""
    rows = kernel.rows_loaded(problem)
    below = min(-problem.m % (rows * kernel.cluster_m), rows / kernel.cluster_n)
    beside = min(-problem.n % (kernel.tile_n * kernel.cluster_n), kernel.tile_n / kernel.cluster_m)
    return max(below, beside)


def _dram_bytes(kernel: Tiling, swizzle: int, raster: Raster, problem: Problem, gpu: Gpu) -> float:
    """Each band sweeps one whole operand again, unless L2 has kept it since the last band."""
    along_m, along_n = kernel.grid(problem)
    line = problem.k * ELEMENT_BYTES[problem.dtype]
    a, b = problem.m * line, problem.n * line
    swept, banded, along, across = (
        (a, b, along_m, along_n) if raster == "along_m" else (b, a, along_n, along_m)
    )
    # Bands that run at the same time share one sweep.
    sweeps = max(1.0, across / max(swizzle, kernel.clusters(problem, gpu.sms) / along))
    missed = max(0.0, 1 - gpu.l2_bytes / 3 / swept)  # each half of L2 keeps its own copy
    beside = _epilogue_bytes(problem.epilogue) * problem.m * problem.n
    return problem.batch * (banded + swept * (1 + missed * (sweeps - 1)) + beside)


def _epilogue_bytes(epilogue: Epilogue | None) -> float:
    """That it writes and reads, for each element of a product."""
    if epilogue is None:
        return 2
    written = sum(STORE_BYTES[dtype] for dtype, _ in epilogue.stores)
    read = sum(DTYPE_BYTES[side.dtype] for side in epilogue.sides if all(side.strides[1:]))
    return (written + read) / epilogue.products
