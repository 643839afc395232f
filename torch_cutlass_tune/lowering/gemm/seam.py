"""How a GEMM reaches us, in two steps.

``get_template_configs`` sees a GEMM's inputs but only part of its rivals, so there we add a
``Placeholder`` to the choices. A preprocessing function then sees them all, and puts the outcome of
our contest in their place. Inductor's own timer never ranks them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch._inductor import config, ir
from torch._inductor.select_algorithm import ExternKernelChoice, get_algorithm_selector_cache
from torch._inductor.virtualized import V

from ...core.decision import Decision
from ...core.problem import Gpu
from ...kernels import operands
from ...profiler.workload import Workload
from ...runtime import library
from ...system import devices
from ...tuning.misses import may_search
from .. import backends, recording
from ..caches import compile_settings
from ..contest import Contest, Request, competitors, leaves_out_triton
from ..graph_state import GraphState
from ..pins import MARK, Pin
from ..ranges import Range
from . import describe, dynamic, rivals
from .deferred import DeferredChoice, can_defer
from .site import Site


class Placeholder(ir.ChoiceCaller):
    """Our place in a list of choices, until ``_resolve`` takes it out."""

    def __init__(self, kernel_inputs: Any, gemm: describe.LoweredGemm) -> None:
        layout = kernel_inputs.output_layout(flexible=False)
        super().__init__("cutlass_tune", list(kernel_inputs.nodes()), layout, "tuned CUTLASS GEMM")
        self.gemm = gemm
        self.settings = replace(compile_settings(), uses_graphs=GraphState.current().uses_graphs)
        self.pin: Pin = getattr(V.graph.current_node, "meta", {}).get(MARK, Pin())
        self.gpu = devices.gpu_of(layout.device)
        self.refusal = self._refusal()
        """Why this GEMM is left to stock Inductor, if it is."""
        if self.refusal is None:
            gemm.freeze_layouts()  # may pad the strides, so look again
            self.refusal = self._refusal()

    def _refusal(self) -> str | None:
        if isinstance(self.gpu, str):
            return self.gpu
        if reason := self.gemm.refusal():
            return reason
        if not self.gemm.is_static:  # each bucket has a plan, or a reason, of its own
            return operands.refusal(self.gemm.problem())
        plan = GraphState.current().plan(self.gemm.problem(), self.gpu, self.settings)
        return plan if isinstance(plan, str) else None

    def hash_key(self) -> str:
        return self.name


def enter(kernel_inputs: Any, op: str, overrides: Mapping[str, Any] | None) -> list[Placeholder]:
    """The choices that we add to stock Inductor's."""
    # "mm-ah" is AutoHeuristic's second look at an mm that we have already entered.
    if not describe.is_autotuning() or op == "mm-ah":
        return []
    entry = Placeholder(kernel_inputs, describe.LoweredGemm.of(kernel_inputs, op, overrides))
    if config.distributed_max_autotune_gemm:  # its choices bypass preprocessing
        GraphState.current().add_settled(Decision.skipped(entry.gemm.problem(), str(entry.refusal)))
        return []

    # Last, so that the user's own filters see every choice; again, in case they were cleared.
    functions = get_algorithm_selector_cache().preprocessing_fns
    if functions[-1:] != [_resolve]:
        functions[:] = [*(f for f in functions if f is not _resolve), _resolve]
    return [entry]


def templates_to_generate(entry: Placeholder, templates: Sequence[Any]) -> Sequence[Any]:
    """Drops Triton's if we will tune the GEMM without them, since generating their code is slow."""
    gemm, settings = entry.gemm, entry.settings
    if entry.refusal or isinstance(entry.gpu, str) or not may_search(settings):
        return templates
    if gemm.is_static:
        is_without = leaves_out_triton(settings, gemm.problem())
    else:  # they would only serve a GEMM that no kernel of ours can run
        plan = GraphState.current().plan(gemm.problem(), entry.gpu, settings)
        is_without = not isinstance(plan, str) and "aten" in competitors(settings, gemm.problem())
    return [x for x in templates if isinstance(x, ExternKernelChoice) or not is_without]


def _resolve(choices: list[Any]) -> list[Any]:
    entries = [choice for choice in choices if isinstance(choice, Placeholder)]
    if not entries:
        return choices
    stock = [choice for choice in choices if not isinstance(choice, Placeholder)]
    left = _choices(entries[-1], stock)  # from torch 2.13 an addmm enters up to three times
    return left[:1] if GraphState.current().is_preview else left


def _choices(entry: Placeholder, stock: list[Any]) -> list[Any]:
    gemm, gpu, settings = entry.gemm, entry.gpu, entry.settings
    stock = rivals.permitted(stock, gemm.problem(), settings.search)
    allowed = competitors(settings, gemm.problem() if gemm.is_static else None)
    contenders = [choice for choice in stock if backends.backend_of(choice) in allowed]
    aten = [choice for choice in contenders if backends.backend_of(choice) == "aten"]

    listed = backends.listed(stock)
    untuned = listed or stock
    if settings.record_file and library.can_run(gemm.problem()):  # a recording run times nothing
        untuned = [c for c in stock if backends.backend_of(c) == "aten"][:1] or untuned

    reason = entry.refusal or rivals.refusal(listed if settings.stock_fallback else [])
    if not reason and contenders and not aten and not gemm.is_static:
        reason = "with dynamic shapes our one rival is ATen, which is not among the backends"
    if reason or isinstance(gpu, str):
        GraphState.current().add_settled(Decision.skipped(gemm.problem(), str(reason)))
        return untuned
    if gemm.is_static:
        return _contest(entry, gpu, contenders, stock) or untuned
    return dynamic.choices(gemm, entry.layout, gpu, settings, stock, entry.pin) or untuned


def _contest(
    entry: Placeholder, gpu: Gpu, contenders: list[Any], stock: list[Any]
) -> list[Any] | None:
    """The one choice to lower, or ``None`` if nothing was tuned."""
    gemm, settings, named = entry.gemm, entry.settings, rivals.by_name(contenders)
    runners = {rival: rivals.runner(choice) for rival, choice in named.items()}
    workload = Workload(gemm.problem(), gpu, entry.layout.device, gemm.views(), runners)
    state, as_recorded = GraphState.current(), functools.partial(recording.item_of_gemm, gemm)
    share = state.shares.of(workload.problem)
    request = Request(workload, settings, as_recorded, contenders, share=share)
    if state.is_preview:
        state.previews.append(Range.static(request))
        return None
    site = Site(entry, workload, named, stock, contest := Contest(request))
    state.add(site)
    is_open = not (contest.is_declined or entry.pin.backend or settings.deterministic)
    if can_defer(contenders) and is_open:
        return [DeferredChoice(site, stock)]
    winner = site.winner()
    return None if winner is None else [winner]
