"""How an epilogue, fp8 and a gradient's layout change the cost model's rates for one kernel.

The rates themselves are those of 16-bit linear layers, which pay none of these.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ...core.epilogue import ROUNDINGS, SOURCES, Step
from ...core.problem import Problem
from .. import cost
from ..elements import ELEMENTS
from .arguments import has_narrow_panels
from .epilogue.program import Program
from .persistent.fused_kernel import FusedKernel
from .persistent.kernel import PersistentKernel
from .swapped import cost as swapped_cost
from .swapped.kernel import SwappedKernel

# Instructions per element, roughly; 1 for any other op. A special-function unit is 4 times slower.
_INSTRUCTIONS = {
    **dict.fromkeys(("exp", "exp2", "sqrt", "rsqrt", "reciprocal", "div"), 5),
    **dict.fromkeys(("tanh", "sigmoid", "erf", "row_sum_exp"), 10),
    **dict.fromkeys(("log", "log2", "log1p", "expm1", "erfc"), 25),
    **dict.fromkeys((*SOURCES, *ROUNDINGS, "neg", "mul"), 0.5),
}


@dataclass(frozen=True)
class Surcharges:
    """In nanoseconds, except the two ratios. The ``swapped_`` ones are for swapped kernels."""

    narrow_line: float = 0.518
    """A ratio: how much more it costs to load an N-major weight in panels of 32 columns, not 64."""
    promotion: float = 113
    """To add fp8 sums up again in float32, each time that a stage is used."""
    instruction: float = 0.000184
    """For one instruction of an epilogue, on one element."""
    late_side_byte: float = 0.0235
    """For a byte of a side matrix that shared memory has no room for during the main loop."""
    fused_last_stores: float = 1.12
    """A ratio: what a fused kernel has in place of ``Rates.last_stores``."""
    swapped_fused_launch: float = 1250
    swapped_promotion: float = 222
    swapped_instruction: float = 0.000845
    swapped_side_byte: float = 0.0987


SURCHARGES = Surcharges()


def persistent_rates(
    kernel: PersistentKernel | FusedKernel, problem: Problem, extra: Surcharges | None = None
) -> cost.Rates:
    loop, rates, extra = kernel.plain, cost.RATES, extra or SURCHARGES
    if has_narrow_panels(
        loop.b_k_major, loop.tile_n // (1 if problem.alternates else problem.products)
    ):
        of_a, of_b = loop.rows_loaded(problem) / loop.cluster_n, loop.tile_n / loop.cluster_m
        factor = 1 + extra.narrow_line * of_b / (of_a + of_b)
        rates = replace(
            rates,
            line_into_sm=rates.line_into_sm * factor,
            line_from_l2=rates.line_from_l2 * factor,
            power_per_line=rates.power_per_line * factor,
        )
    return _fused_rates(kernel, rates, extra) if isinstance(kernel, FusedKernel) else rates


@functools.lru_cache(maxsize=4096)
def _fused_rates(kernel: FusedKernel, rates: cost.Rates, extra: Surcharges) -> cost.Rates:
    loop, program = kernel.plain, kernel.program
    late_bytes = sum(program.staged_sizes) * max(0, 1 - kernel.slots / kernel.pieces)
    per_output = sum(program.store_sizes) / 2 * rates.stored_element
    per_output += _instructions(program) * extra.instruction + late_bytes * extra.late_side_byte
    return replace(
        rates,
        stage_handover=rates.stage_handover + ELEMENTS[loop.element].promotes * extra.promotion,
        stored_element=per_output / program.products,
        last_stores=extra.fused_last_stores,
    )


def swapped_rates(
    kernel: SwappedKernel, split: int, extra: Surcharges | None = None
) -> swapped_cost.SwappedRates:
    rates, program, extra = swapped_cost.RATES, kernel.program, extra or SURCHARGES
    if program is None:
        return rates
    per_output = _instructions(program) * extra.swapped_instruction
    per_output += sum(program.staged_sizes) * extra.swapped_side_byte
    promotion = ELEMENTS[kernel.element].promotes * extra.swapped_promotion
    return replace(
        rates,
        mma_cycle=rates.mma_cycle + promotion / swapped_cost.cycles_of(kernel),
        launch=rates.launch + extra.swapped_fused_launch,
        summed_element=rates.summed_element + per_output / program.products / split,
    )


@functools.lru_cache(maxsize=256)
def _instructions(program: Program) -> float:
    return sum(_INSTRUCTIONS.get(Step.parse(step).op, 1) for step in program.steps)
