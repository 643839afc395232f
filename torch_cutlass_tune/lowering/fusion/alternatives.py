"""Has Inductor compile the alternatives to a fused kernel, and runs them under our timer."""

from __future__ import annotations

import contextlib
import functools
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
from ..backends import UNTUNED, is_max_autotune
from ..graph_state import GraphState
from ..nodes import CutlassGemm
from ..symbols import Values, at, size_at
from .excerpt import Excerpt
from .flow import layout_of, offset_of, shape_of, value_of

# Pointwise kernels get the few configurations of a plain compile: tuning them takes many seconds.
_SETTINGS = {
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "graph_partition": False,
    "triton.cudagraphs": False,
    "benchmark_harness": False,
}
# What is timed here is called from Python, whatever wrapper the user's graph gets.
_IN_PYTHON = {"triton.autotune_at_compile_time": False, "triton.store_cubin": False}


def view_of(node: Node) -> View:
    """Its sizes may be symbolic. It is aligned as the example is."""
    layout, offset = layout_of(node), size_at(offset_of(node)) % ALIGNMENT_BYTES
    return View(node.name, layout.shape, layout.strides, offset, layout.dtype)


@contextlib.contextmanager
def lowered(excerpt: Excerpt, *, is_preview: bool = False) -> Iterator[tuple[Any, GraphState]]:
    """Lowers it as a graph of its own, which is the current one in the block."""
    examples = list(map(value_of, excerpt.graph.find_nodes(op="placeholder")))
    module = GraphModule({}, excerpt.graph)
    with _in_python():
        shape_env = V.graph.sizevars.shape_env
        graph = GraphLowering(module, examples, shape_env=shape_env, is_inference=True)
        graph.ras_by_symbol = {}  # the user's graph makes these checks, and has their other symbols
        state = GraphState.current().lend_to(graph, is_preview=is_preview)
        with V.set_graph_handler(graph):
            graph.run(*examples)
            yield graph, state


@contextlib.contextmanager
def _in_python() -> Iterator[None]:
    """The rivals stay those of the user's graph: a C++ wrapper has no call of cuBLASLt's own."""
    rivals = {"triton.autotune_cublasLt": False} if config.cpp_wrapper else {}
    with config.patch(_IN_PYTHON | rivals), V.set_aot_compilation(False):
        yield


def source_of(excerpt: Excerpt) -> str:
    """A module whose ``call`` runs it, with its GEMMs on ATen."""
    with spending(), config.patch(_SETTINGS | UNTUNED), lowered(excerpt) as (graph, _):
        source: str = graph.codegen()[0].value
    return source


class Alternative:
    """An excerpt whose GEMMs go to the fastest kernel of ``backend``, or without one to ATen.

    It reads those of its inputs that are among ``written`` from the fused kernel's outputs.
    If it ``descends``, Inductor tunes its Triton kernels by coordinate descent.
    """

    def __init__(
        self,
        excerpt: Excerpt,
        backend: Backend | None = None,
        written: Sequence[Node] = (),
        *,
        descends: bool = False,
    ) -> None:
        self._settings = _SETTINGS | {"coordinate_descent_tuning": descends}
        self._excerpt, self._backend, self._written = excerpt, backend, list(written)
        self._load: Callable[[], Any] | None = None
        self._call: Callable[[list[Any]], object] | None = None
        self._failure = ""
        self._ordinary_launches = 0

    def runner(self, values: Values) -> RivalRunner:
        inputs = (node for node in self._excerpt.inputs if node not in self._written)
        views = tuple(view_of(node).resized(at(values)) for node in inputs)
        return RivalRunner(
            views, functools.partial(self._bind, values), lambda: self._ordinary_launches
        )

    def generate(self) -> None:
        """Once, for all sizes. Inductor's workers then compile its kernels in the background."""
        if self._load or self._failure:
            return
        with self._compiling(), lowered(self._excerpt) as (graph, state):
            for decision in state.decisions():
                if decision.winner != self._backend:
                    self._failure = f"{self._backend} has no kernel for it: {decision.reason}"
                    return
            with spending():
                file = PyCodeCache.write(graph.codegen()[0].value)
            self._ordinary_launches = sum(
                not isinstance(step.node, CutlassGemm | ir.NopKernel | ir.MultiOutput)
                for step in graph.scheduler.nodes
            )
            self._load = functools.partial(
                PyCodeCache.load_by_key_path, *file, attrs=graph.constants
            )

    def compile(self) -> None:
        self.generate()
        if self._load and not (self._call or self._failure):
            with self._compiling(), spending():
                self._call = self._load().call

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """A failure is left to the contest, which records it."""
        tuning = {"max_autotune_gemm": is_max_autotune()} if self._backend else UNTUNED
        try:
            with config.patch(self._settings | tuning):
                yield
        except Exception as error:  # Inductor and Triton raise many kinds
            self._failure = f"Inductor could not compile it: {error!r}"

    def _bind(self, values: Values, operands: OperandSet) -> Callable[[], object]:
        if (call := self._call) is None:
            raise LaunchError(self._failure or "it was not compiled")
        resize = at(values)
        tensors = [
            operands.outputs[self._written.index(node)].view([*map(resize, shape_of(node))])
            if node in self._written
            else operands.tensor(view_of(node).resized(resize))
            for node in self._excerpt.inputs
        ]
        arguments = [*map(resize, self._excerpt.symbols), *tensors]
        return lambda: call(list(arguments))  # it empties the list
