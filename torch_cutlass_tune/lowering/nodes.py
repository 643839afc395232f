"""Our kernel as one of Inductor's choices, and as a call in its generated code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelCaller

from ..runtime import gemm
from ..runtime.table import Table
from ..system.files import digest
from .steady import are_steady
from .symbols import Size

RUNTIME = "cutlass_tune_runtime"
"""The name under which generated code imports ``runtime.gemm``."""


def write_at_top(wrapper: Any, line: str) -> None:
    """Put a line at the top of the generated module, once. A statement may use the runtime."""
    while getattr(wrapper, "parent_wrapper", None) is not None:  # a partition or a subgraph
        wrapper = wrapper.parent_wrapper
    if not line.startswith("#"):
        wrapper.add_import_once(f"import {gemm.__name__} as {RUNTIME}")
    wrapper.add_import_once(line)


class CutlassGemm(ir.ExternKernelOut):
    """``arguments`` are the sizes that a call passes, and ``unfused`` is a module's source."""

    def __init__(
        self,
        layout: Any,
        inputs: list[Any],
        table: Table,
        arguments: Mapping[str, tuple[Size, ...]],
        unfused: str = "",
    ) -> None:
        super().__init__(layout, inputs, kwargs=dict(arguments), python_kernel_name="cutlass_tune")
        self._table, self._unfused = table, unfused

    def define(self, wrapper: Any) -> None:
        """It has its name from then on."""
        text, unfused = replace(self._table, is_steady=self._is_steady()).text, self._unfused
        self.python_kernel_name = name = f"cutlass_tune_{digest(text + unfused)[:10]}"
        loaded = f", torch._inductor.codecache.PyCodeCache.load({unfused!r}).call" * bool(unfused)
        write_at_top(wrapper, f"{name} = {RUNTIME}.Gemm({text!r}{loaded})")

    def _is_steady(self) -> bool:
        roles = (x.role for x in self._table.buckets[0].problem.inputs())
        pairs = zip(self.inputs, roles, strict=False)
        weights = [node for node, role in pairs if role in ("weight", "scale", "shift")]
        return are_steady(weights, self, lambda x: isinstance(x, CutlassGemm) and not x._table.axis)

    def codegen(self, wrapper: Any) -> None:
        self.define(wrapper)
        super().codegen(wrapper)


class CutlassChoice(ExternKernelCaller):
    """An ``ExternKernelCaller``, because Inductor hands only those the operands' own views."""

    def __init__(
        self,
        name: str,
        table: Table,
        input_nodes: list[Any],
        layout: Any,
        sizes: tuple[Size, ...] = (),
    ) -> None:
        # The parent's constructor wants a function in Inductor's own table of library kernels.
        ir.ChoiceCaller.__init__(self, name, input_nodes, layout, name)
        self.has_out_variant = True
        self._table = table
        self._arguments = {"sizes": sizes} if sizes else {}

    def __str__(self) -> str:
        return f"CutlassChoice({self.description})"

    def hash_key(self) -> str:
        return self._table.text

    def to_callable(self) -> Any:
        return gemm.Gemm(self._table.text)

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "cutlass_tune", "kernel_call_name": self.name}

    def output_node(self) -> Any:
        call = CutlassGemm(self.layout, self.input_nodes, self._table, self._arguments)
        return ir.TensorBox.create(call)
