"""The patches through which a graph's GEMMs reach us."""

from __future__ import annotations

from typing import Any

from ...config.snapshot import is_enabled
from ...system import devices
from ...tuning import processes
from .. import agenda, backends, idle, ownership
from ..caches import compile_settings
from ..gemm import describe, seam
from ..graph_state import GraphState
from . import guards


def add_ours(
    stock: Any,
    self: Any,
    kernel_inputs: Any,
    templates: Any,
    op_name: str,
    kwarg_overrides: Any = None,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    ours = seam.enter(kernel_inputs, op_name, kwarg_overrides) if is_enabled() else []
    templates = seam.templates_to_generate(ours[0], templates) if ours else templates
    theirs = stock(self, kernel_inputs, templates, op_name, kwarg_overrides, *args, **kwargs)
    return [*theirs, *ours]


def tune_before_lowering(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if is_enabled():
        idle.note_graph()
        guards.note_compile()
        ownership.disown_inputs(self)
        GraphState.current()  # which lists its products, even if none reaches us
        agenda.tune_ahead(self)
    return stock(self, *args, **kwargs)


def warm_up_while_tracing(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """AOTAutograd traces only after a miss of its cache, and seconds before the first search."""
    is_on = is_enabled() and describe.is_autotuning() and not describe.compile_refusal()
    if is_on and (gpu := devices.gpu_in_use()):
        processes.warm_up(gpu, compile_settings())
    return stock(*args, **kwargs)


def read_backend_list(stock: Any, backend: str) -> bool:
    if is_enabled() and backends.is_listed("CUTLASS"):
        if backend.upper() == "CUTLASS":
            return False  # the word means us, so the in-tree backend stays off
        if backend.upper() == "ATEN":
            return True  # kept in reserve, for the GEMMs that we decline
    return stock(backend)
