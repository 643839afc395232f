"""Holds a contest during scheduling, where Triton's templates are among the rivals.

Lowering the winner at once would forfeit Inductor's fusion of neighbouring pointwise work into a
Triton template. Waiting also lets all the GEMMs of a graph compile at the same time.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

from torch._inductor import config, ir
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.select_algorithm import ExternKernelCaller, TritonTemplateCaller
from torch.utils._ordered_set import OrderedSet

from ...system import devices
from . import rivals
from .site import Site


def can_defer(choices: list[Any]) -> bool:
    renamed = hasattr(config, "benchmark_template_fusion")  # in torch 2.16
    weighs_fusions = (
        config.benchmark_template_fusion if renamed else config.benchmark_epilogue_fusion
    )
    return weighs_fusions and any(isinstance(choice, TritonTemplateCaller) for choice in choices)


class DeferredChoice(ir.ChoiceCaller):
    def __init__(self, site: Site, stock: list[Any]) -> None:
        super().__init__("cutlass_tune", site.input_nodes, site.layout, "tuned when scheduled")
        self._site = site
        self._stock = stock

    def output_node(self) -> Any:
        return ir.TensorBox.create(ContestBuffer(self._site, self._stock))


class ContestBuffer(ir.MultiTemplateBuffer):
    """Unfused, it becomes our contest's winner. Whether a fusion pays is left to Inductor."""

    def __init__(self, site: Site, stock: list[Any]) -> None:
        templates = [choice for choice in stock if isinstance(choice, TritonTemplateCaller)]
        # The remaining parameters say which inputs a template can fuse work into. They differ
        # between torch versions, but each is named after an attribute of the templates.
        _, _, _, _, *fusible = inspect.signature(ir.MultiTemplateBuffer).parameters
        allowed: list[Any] = [
            OrderedSet(name for template in templates for name in getattr(template, attribute))
            for attribute in fusible
        ]
        super().__init__(site.layout, site.input_nodes, self._times_for_fusion, stock, *allowed)
        self._site = site
        self._stock = stock

    def get_min_choice(self, hint_override: int | None = None) -> tuple[Any, float]:
        winner = self._site.winner()
        if winner is None or self.make_kernel_render is not None:  # not tuned, or already fused
            return super().get_min_choice(hint_override)
        times = self._choice_timings.get(hint_override) or self._site.final_times_ms()
        return winner, times[winner]

    def finalize_as_triton_caller(self, caller: Any) -> None:
        super().finalize_as_triton_caller(caller)
        if self._site.winner() is not None:
            self._site.note_fusion(caller)

    def _times_for_fusion(self, hint_override: int | None = None) -> dict[Any, float]:
        winner = self._site.winner()
        library = [c for c in self._stock if isinstance(c, ExternKernelCaller)]
        if winner is None:
            # Nothing could be timed, so the default stays: ATen's, if there is one. No fused
            # kernel is tried against a time that is unknown.
            return {(library or self._stock)[0]: math.inf}

        # Inductor sets its own timer's fused kernel against this time plus the pointwise kernel's.
        # That timer reads high on small GEMMs and, taking a minimum, low on throttled ones. With
        # the lesser of the two measurements, a fusion has to pay by both. It also empties L2
        # before the pointwise kernel, which in a model reads the GEMM's output from there, so only
        # templates that are nearly as fast as the winner are offered.
        final_times = self._site.final_times_ms()
        times = {choice: final_times[choice] for choice in self._site.worth_fusing_into()}
        if self._site.may_time and any(isinstance(c, TritonTemplateCaller) for c in times):
            times[winner] = min(times[winner], self._by_inductors_timer(winner))
        # Where an input's layout rules a template out, Inductor takes the first ATen choice here.
        return times | {choice: math.inf for choice in library if choice not in times}

    def _by_inductors_timer(self, choice: Any) -> float:
        """Infinite if it cannot be measured now: a stored decision must still be usable."""
        workload = self._site.workload
        if devices.is_capturing():
            return math.inf
        try:
            with workload.real_tensors():
                (operands,) = workload.make_sets(1)
                return benchmarker.benchmark_gpu(rivals.runner(choice).bind(operands))
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return math.inf
