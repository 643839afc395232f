"""How a GEMM reaches us, in two steps.

``get_template_configs`` sees a GEMM's inputs but only part of its rivals, so there we add an
``Entry`` to the choices. A preprocessing function then sees them all, and puts the outcome of
our contest in their place. Inductor's own timer never ranks them.
"""

from __future__ import annotations

from typing import Any

from torch._inductor import config, ir
from torch._inductor.select_algorithm import get_algorithm_selector_cache
from torch._inductor.virtualized import V

from .. import devices
from ..decision import Decision
from ..profiler.arena import Arena
from ..search.plan import Plan
from . import backends, describe, rivals
from .caches import compile_settings
from .deferred import DeferredChoice, can_defer
from .ledger import Ledger
from .pins import MARK, Pin
from .site import Site


class Entry(ir.ChoiceCaller):
    """Our place in a list of choices, until ``_resolve`` takes it out."""

    def __init__(self, kernel_inputs: Any, op: str) -> None:
        self.nodes = describe.nodes_by_role(kernel_inputs, op)
        layout = kernel_inputs.output_layout(flexible=False)
        super().__init__("cutlass_tune", list(self.nodes.values()), layout, "tuned CUTLASS GEMM")
        self.settings = compile_settings()
        self.pin: Pin = getattr(V.graph.current_node, "meta", {}).get(MARK, Pin())
        self.problem = describe.problem_of(kernel_inputs, op)
        self.gpu = devices.gpu_of(layout.device)
        self.plan = self._plan(kernel_inputs, op)
        """Or why this GEMM is left to stock Inductor."""

    def _plan(self, kernel_inputs: Any, op: str) -> Plan | str:
        if isinstance(self.gpu, str):
            return self.gpu
        ledger = Ledger.current()
        found = describe.refusal(kernel_inputs, op) or ledger.plan(
            self.problem, self.gpu, self.settings
        )
        if isinstance(found, str):
            return found
        describe.freeze_layouts(kernel_inputs)  # may pad the strides, so look again
        self.problem = describe.problem_of(kernel_inputs, op)
        return ledger.plan(self.problem, self.gpu, self.settings)

    def hash_key(self) -> str:
        return self.name


def enter(kernel_inputs: Any, op: str) -> list[Entry]:
    """The choices that we add to stock Inductor's."""
    # "mm-ah" is AutoHeuristic's second look at an mm that we have already entered.
    if not describe.is_autotuning() or op == "mm-ah":
        return []
    entry = Entry(kernel_inputs, op)
    if config.distributed_max_autotune_gemm:  # its choices bypass preprocessing
        Ledger.current().add_settled(Decision.skipped(entry.problem, str(entry.plan)))
        return []

    # Last, so that the user's own filters see every choice; again, in case they were cleared.
    functions = get_algorithm_selector_cache().preprocessing_fns
    if functions[-1:] != [_resolve]:
        functions[:] = [*(f for f in functions if f is not _resolve), _resolve]
    return [entry]


def _resolve(choices: list[Any]) -> list[Any]:
    entries = [choice for choice in choices if isinstance(choice, Entry)]
    if not entries:
        return choices
    entry = entries[-1]  # from torch 2.13 an addmm enters up to three times
    stock = [choice for choice in choices if not isinstance(choice, Entry)]
    listed = backends.listed(stock)
    contenders = listed if entry.settings.stock_fallback else []
    stock_path = listed or stock
    ledger = Ledger.current()

    plan = entry.plan if isinstance(entry.plan, str) else rivals.refusal(contenders) or entry.plan
    if isinstance(plan, str) or isinstance(entry.gpu, str):
        ledger.add_settled(Decision.skipped(entry.problem, str(plan)))
        return stock_path

    named = rivals.by_name(contenders)
    arena = Arena(
        entry.problem,
        entry.gpu,
        entry.layout.device,
        {role: describe.view_of(node) for role, node in entry.nodes.items()},
        {rival: rivals.runner(choice) for rival, choice in named.items()},
    )
    tuning, wait_for_rivals = ledger.tuning(arena, plan, entry.settings, contenders)
    site = Site(entry, arena, named, tuning, wait_for_rivals)
    ledger.add(site)
    is_declined = tuning.decision is not None and tuning.decision.winner is None
    if can_defer(contenders) and not is_declined and entry.pin.backend is None:
        return [DeferredChoice(site, stock)]
    winner = site.winner()
    return stock_path if winner is None else [winner]
