"""Has Inductor compile the alternatives to a fused kernel, and runs them under our timer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from ...core.decision import Backend
from ...core.problem import ALIGNMENT_BYTES
from ...kernels.family import LaunchError
from ...profiler.operands import OperandSet, View
from ...profiler.workload import RivalRunner
from ...system.deadline import spending
from ..backends import is_max_autotune
from ..graph_state import GraphState
from ..nodes import CutlassGemm
from .aten_ops import dtype_of
from .extract import Excerpt
from .flow import value_of

# Pointwise kernels get the few configurations of a plain compile: tuning them takes many seconds.
_SETTINGS = {
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "graph_partition": False,
    "triton.cudagraphs": False,
}


def view_of(node: Node) -> View:
    value = value_of(node)
    offset = int(value.storage_offset()) % ALIGNMENT_BYTES
    return View(node.name, tuple(value.shape), tuple(value.stride()), offset, dtype_of(node))


@contextlib.contextmanager
def lowered(excerpt: Excerpt, *, is_preview: bool = False) -> Iterator[tuple[Any, GraphState]]:
    """Lowers it as a graph of its own, which is the current one in the block."""
    examples = list(map(value_of, excerpt.inputs))
    module = GraphModule({}, excerpt.graph)
    graph = GraphLowering(module, examples, shape_env=V.graph.sizevars.shape_env, is_inference=True)
    state = GraphState.current().lend_to(graph, is_preview=is_preview)
    with V.set_graph_handler(graph):
        graph.run(*examples)
        yield graph, state


class Alternative:
    """An excerpt whose GEMMs, if it has any, go to ``backend``.

    It reads those of its inputs that are among ``written`` from the fused kernel's outputs.
    """

    def __init__(
        self, excerpt: Excerpt, backend: Backend | None = None, written: Sequence[Node] = ()
    ) -> None:
        self._excerpt, self._backend, self._written = excerpt, backend, list(written)
        self._call: Callable[[list[Any]], object] | str = "it was not compiled"
        self._ordinary_launches = 0

    @property
    def runner(self) -> RivalRunner:
        views = tuple(view_of(node) for node in self._excerpt.inputs if node not in self._written)
        return RivalRunner(views, self._bind, lambda: self._ordinary_launches)

    def compile(self) -> None:
        """Tunes its GEMMs on the way. A failure is left to the contest, which records it."""
        try:
            settings = {**_SETTINGS, "max_autotune_gemm": is_max_autotune()}
            with config.patch(settings), lowered(self._excerpt) as (graph, state):
                for decision in state.decisions():
                    if decision.winner != self._backend:
                        self._call = f"{self._backend} has no kernel for it: {decision.reason}"
                        return
                with spending():
                    code, _ = graph.codegen()
                    key, path = PyCodeCache.write(code.value)
                    self._call = PyCodeCache.load_by_key_path(key, path, attrs=graph.constants).call
            self._ordinary_launches = sum(
                not isinstance(step.node, CutlassGemm | ir.NopKernel | ir.MultiOutput)
                for step in graph.scheduler.nodes
            )
        except Exception as error:  # Inductor and Triton raise many kinds
            self._call = f"Inductor could not compile it: {error!r}"

    def _bind(self, operands: OperandSet) -> Callable[[], object]:
        if isinstance(call := self._call, str):
            raise LaunchError(call)
        tensors = [
            operands.outputs[self._written.index(node)].view(value_of(node).shape)
            if node in self._written
            else operands.tensor(view_of(node))
            for node in self._excerpt.inputs
        ]
        return lambda: call(list(tensors))  # it empties the list
