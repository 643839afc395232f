"""Writes our calls, their kernels and their fallbacks into Inductor's C++ wrapper."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from ...build.pool import wait_for
from ...core.problem import Gpu
from ...kernels import source_of
from ...runtime.binaries import binary_of
from ...runtime.table import Table
from ...system import devices
from ...system.files import digest
from ..backends import UNTUNED
from ..symbols import Size
from . import text
from .cases import Case, cases_of, examples_of, variables_of

_ATTRIBUTE = "_cutlass_tune_writer"

Fallback = Callable[[], None]
"""Writes the lines that do a call's work without our kernels."""


class Writer:
    @classmethod
    def of(cls, wrapper: Any) -> Writer:
        if not hasattr(wrapper, _ATTRIBUTE):
            setattr(wrapper, _ATTRIBUTE, cls(wrapper))
        writer: Writer = getattr(wrapper, _ATTRIBUTE)
        return writer

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._defined, self._subgraphs = wrapper, set[str](), itertools.count()
        wrapper.header.splice(text.LAUNCHER)
        construct = wrapper.codegen_model_constructor

        def construct_and_load() -> None:
            """So that a package fails as it is loaded, and no call waits for a kernel."""
            construct()
            wrapper.prefix._lines.insert(-1, "    cutlass_tune::Loaded::on(this->device_idx_);")

        wrapper.codegen_model_constructor = construct_and_load

    def call(
        self,
        table: Table,
        device: torch.device,
        tensors: Sequence[str],
        sizes: Sequence[Size],
        fallback: Fallback | None,
    ) -> None:
        """``sizes`` are those of a dynamic problem, as in ``Problem.sizes``."""
        wrapper, name = self._wrapper, f"gemm_{digest([table.text, str(sizes)])[:10]}"
        variables = variables_of(sizes)
        if name not in self._defined:
            gpu = devices.gpu_of(device)
            assert isinstance(gpu, Gpu)
            all_sms = gpu.sms + (devices.reserved_sms() or 0)
            self._define(name, [*cases_of(table, sizes, examples_of(variables), gpu, all_sms)])
        given = ", ".join(f"int64_t({wrapper.codegen_sizevar(size)})" for size in variables)
        wrapper.writeline(f"if (!cutlass_tune::{name}({{{', '.join(tensors)}}}, {{{given}}})) {{")
        if fallback:
            fallback()
        else:
            fault = f"a tensor of {table.buckets[0].problem} is less aligned than at compile time"
            wrapper.writeline(f'    cutlass_tune::fail("{fault}");')
        wrapper.writeline("}")

    def on_aten(self, stock: Any, out: str) -> Fallback:
        """``stock`` is the node of ATen's choice, which nothing reads."""
        # Here and not in the branch, since Inductor reuses what it declares for them.
        arguments = [out, *stock.codegen_args(), *stock.codegen_kwargs(skip_out=True)]
        call = stock.get_kernel_name(), arguments, stock.get_device().type
        return lambda: self._wrapper.generate_c_shim_extern_kernel_call(*call)

    def as_inductor(self, graph: Graph, tensors: Sequence[str]) -> Fallback:
        """``graph`` takes any symbols and then the tensors, and returns nothing."""
        wrapper, name = self._wrapper, f"cutlass_tune_unfused_{next(self._subgraphs)}"
        examples = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        # In torch 2.11, ATen's choice for this op calls a C function that does not exist.
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten._grouped_mm.default):
            node.meta["should_fallback"] = True
        subgraph = ir.Subgraph(name=name, graph_module=GraphModule({}, graph))
        subgraph.graph = V.graph.make_subgraph(subgraph.graph_module, examples, name)
        subgraph.graph.ras_by_symbol = {}  # the user's graph makes these checks

        def write() -> None:
            with config.patch(UNTUNED | {"max_autotune": False}):
                with V.set_graph_handler(subgraph.graph):
                    subgraph.graph.run(*examples)
                symbols = map(str, examples[: -len(tensors)])
                wrapper.writeline(EnterSubgraphLine(wrapper, subgraph.graph))
                wrapper.codegen_subgraph(subgraph, [*symbols, *tensors], [])
                wrapper.writeline(ExitSubgraphLine(wrapper))

        return write

    def _define(self, name: str, cases: Sequence[Case]) -> None:
        found = {
            source_of(x.candidate, x.problem): (x, plan) for _, x, plan in cases if x.candidate
        }
        sources = [source for source in found if source.symbol not in self._defined]
        binaries = {source: binary_of(source, found[source][0].built_by) for source in sources}
        kernels = (text.kernels(x, wait_for(binaries[x]).code, found[x][1]) for x in sources)
        lines = [*itertools.chain(*kernels), *text.function(name, cases)]
        self._wrapper.header.writelines(text.in_namespace(lines))
        self._defined |= {name, *(source.symbol for source in sources)}
