"""Our kernel as one of Inductor's choices, and as a call in its generated code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelCaller
from torch._inductor.virtualized import V
from torch.fx import Graph

from ..runtime import gemm
from ..runtime.table import Table
from ..system.files import digest
from .cpp.wrapper import Writer
from .steady import are_steady
from .symbols import Size

RUNTIME = "cutlass_tune_runtime"
"""The name under which generated code imports ``runtime.gemm``."""


def write_at_top(wrapper: Any, line: str) -> None:
    """Put a line at the top of the generated module, once. A statement may use the runtime."""
    if V.graph.aot_mode:  # which has no module, and is not cached
        return
    while getattr(wrapper, "parent_wrapper", None) is not None:  # a partition or a subgraph
        wrapper = wrapper.parent_wrapper
    if not line.startswith("#"):
        wrapper.add_import_once(f"import {gemm.__name__} as {RUNTIME}")
    wrapper.add_import_once(line)


class Unfused(NamedTuple):
    """Inductor's own form of a dynamic fusion, for the sizes at which no kernel of ours runs."""

    graph: Graph
    symbols: Sequence[Size]
    source: str
    """Of a Python module."""


class CutlassGemm(ir.ExternKernelOut):
    """``sizes`` are a dynamic problem's. A C++ wrapper falls back on ``stock``, ATen's node."""

    def __init__(
        self,
        layout: Any,
        inputs: list[Any],
        table: Table,
        sizes: tuple[Size, ...] = (),
        unfused: Unfused | None = None,
        stock: Any = None,
    ) -> None:
        # Through these, Inductor also learns which symbols the call needs.
        kwargs = {"sizes": sizes} if sizes else {}
        kwargs |= {"symbols": tuple(unfused.symbols)} if unfused else {}
        super().__init__(layout, inputs, kwargs=kwargs, python_kernel_name="cutlass_tune")
        self._table, self._sizes, self._unfused, self._stock = table, sizes, unfused, stock

    def codegen(self, wrapper: Any) -> None:
        self.write_call(wrapper, self.codegen_reference())

    def write_call(self, wrapper: Any, out: str) -> None:
        table = replace(self._table, is_steady=self._is_steady())
        tensors = [node.codegen_reference() for node in self.inputs]
        if V.graph.cpp_wrapper:
            self._write_cpp(Writer.of(wrapper), table, [*tensors, out])
            return
        source = self._unfused.source if self._unfused else ""
        name = f"cutlass_tune_{digest(table.text + source)[:10]}"
        loaded = f", torch._inductor.codecache.PyCodeCache.load({source!r}).call" * bool(source)
        write_at_top(wrapper, f"{name} = {RUNTIME}.Gemm({table.text!r}{loaded})")
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{name}({', '.join([*tensors, *self.codegen_kwargs()])}, out={out})")

    def _write_cpp(self, writer: Writer, table: Table, tensors: list[str]) -> None:
        fallback = None
        if self._unfused:
            fallback = writer.as_inductor(self._unfused.graph, tensors)
        elif self._stock is not None:
            fallback = writer.on_aten(self._stock, tensors[-1])
        writer.call(table, self.get_device(), tensors, self._sizes, fallback)

    def _is_steady(self) -> bool:
        roles = (x.role for x in self._table.buckets[0].problem.inputs())
        pairs = zip(self.inputs, roles, strict=False)
        weights = [node for node, role in pairs if role in ("weight", "scale", "shift")]
        return are_steady(weights, self, lambda x: isinstance(x, CutlassGemm) and not x._table.axis)


class CutlassChoice(ExternKernelCaller):
    """An ``ExternKernelCaller``, because Inductor hands only those the operands' own views."""

    def __init__(
        self,
        name: str,
        table: Table,
        input_nodes: list[Any],
        layout: Any,
        stock: Sequence[Any],
        sizes: tuple[Size, ...] = (),
    ) -> None:
        # The parent's constructor wants a function in Inductor's own table of library kernels.
        ir.ChoiceCaller.__init__(self, name, input_nodes, layout, name)
        self.has_out_variant = True
        self._table, self._sizes = table, sizes
        self._aten = next((x for x in stock if getattr(x, "has_out_variant", False)), None)

    def __str__(self) -> str:
        return f"CutlassChoice({self.description})"

    def hash_key(self) -> str:
        return self._table.text

    def to_callable(self) -> Any:
        return gemm.Gemm(self._table.text)

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "cutlass_tune", "kernel_call_name": self.name}

    def output_node(self) -> Any:
        stock = self._aten.output_node().data.data if self._aten and V.graph.cpp_wrapper else None
        call = CutlassGemm(self.layout, self.input_nodes, self._table, self._sizes, stock=stock)
        return ir.TensorBox.create(call)
