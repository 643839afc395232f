"""Predicts a swapped candidate's time, on the scale of ``cost.estimate_us``."""

from __future__ import annotations

from dataclasses import dataclass

from ....core.problem import Gpu, Problem
from ...cost import slowest
from .kernel import SwappedKernel, reachable


@dataclass(frozen=True)
class SwappedRates:
    """Times are in nanoseconds. A line is the 128 bytes of one row of a tile in one step."""

    mma_cycle: float = 0.662
    line_into_sm: float = 1.38
    line_from_l2: float = 0.0105
    load_latency: float = 1160
    dram_byte: float = 0.000296
    dram_visit: float = 0.00564
    launch: float = 1270
    launch_without_overlap: float = 180
    cluster_launch: float = 627
    summed_element: float = 0.169
    further_wave: float = 133


RATES = SwappedRates()


def cycles_of(kernel: SwappedKernel) -> float:
    """The tensor cores' cycles for one step of K."""
    return kernel.tile_n / 64 * max(2 * kernel.tile_m, 64 + kernel.tile_m)


def estimate_us(
    kernel: SwappedKernel, split: int, problem: Problem, gpu: Gpu, rates: SwappedRates
) -> float:
    wide = problem.widened
    blocks = sum(kernel.items_of_parts(problem)) * split
    slots = reachable(gpu.sms * kernel.blocks_per_sm, split)
    waves = -(-blocks // max(1, slots))
    per_sm = max(waves, -(-blocks * kernel.blocks_per_sm // max(1, slots)))
    stages_of_k = -(-wide.k // kernel.tile_k)
    steps = -(-stages_of_k // split) * kernel.k_bytes / 128

    rows = kernel.rows_loaded(problem)
    weight_lines = kernel.weight_bytes / kernel.k_bytes
    lines = rows + weight_lines
    cycles = cycles_of(kernel)
    k_bytes = wide.k * kernel.k_bytes / kernel.tile_k
    # Device memory is faster the more of a row is asked for at once.
    dram_byte = rates.dram_byte + rates.dram_visit / kernel.k_bytes
    dram_lines = problem.m + wide.n * weight_lines / kernel.tile_n
    main_loops = slowest(
        per_sm * steps * cycles * rates.mma_cycle,
        per_sm * steps * lines * rates.line_into_sm,
        blocks * steps * lines * rates.line_from_l2,
        waves * steps * rates.load_latency * 128 / (kernel.k_bytes * (kernel.stages - 1)),
        problem.batch * dram_lines * k_bytes * dram_byte,
    )
    # The next launch overlaps with this one as far as there is room for its blocks.
    room = gpu.sms * kernel.blocks_per_sm_in(blocks, split, gpu.sms)
    crowding = min(1, max(0, 2 * blocks / room - 1))
    fixed = rates.launch + crowding * rates.launch_without_overlap
    fixed += (split - 1) ** 0.5 * rates.cluster_launch + (waves - 1) * rates.further_wave
    return (fixed + main_loops + per_sm * rows * kernel.tile_n * rates.summed_element) / 1000
