"""Our kernel as one of Inductor's choices, and as a call in its generated code."""

from __future__ import annotations

from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelCaller

from .. import runtime
from ..decision import Candidate
from ..files import digest
from ..problem import Problem

RUNTIME = "cutlass_tune_runtime"


def write_at_top(wrapper: Any, line: str) -> None:
    """Put a statement at the top of the generated module, once, with the runtime imported."""
    while getattr(wrapper, "parent_wrapper", None) is not None:  # a partition or a subgraph
        wrapper = wrapper.parent_wrapper
    wrapper.add_import_once(f"import {runtime.__name__} as {RUNTIME}")
    wrapper.add_import_once(line)


class CutlassGemm(ir.ExternKernelOut):
    runner: type = runtime.Gemm

    def __init__(self, layout: Any, inputs: list[Any], spec: str) -> None:
        name = f"cutlass_tune_{digest(spec)[:10]}"
        super().__init__(layout, inputs, python_kernel_name=name)
        self.definition = f"{name} = {RUNTIME}.{self.runner.__name__}({spec!r})"

    def codegen(self, wrapper: Any) -> None:
        write_at_top(wrapper, self.definition)
        super().codegen(wrapper)


class CutlassChoice(ExternKernelCaller):
    """An ``ExternKernelCaller``, because Inductor hands only those the operands' own views."""

    def __init__(
        self, problem: Problem, candidate: Candidate, sms: int, input_nodes: list[Any], layout: Any
    ) -> None:
        # The parent's constructor wants a function in Inductor's own table of library kernels.
        ir.ChoiceCaller.__init__(self, candidate.kernel, input_nodes, layout, str(candidate))
        self.has_out_variant = True
        self._spec = runtime.spec_of(problem, candidate, sms)

    def __str__(self) -> str:
        return f"CutlassChoice({self.description})"

    def hash_key(self) -> str:
        return self._spec

    def to_callable(self) -> runtime.Gemm:
        return runtime.Gemm(self._spec)

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "cutlass_tune", "kernel_call_name": self.name}

    def output_node(self) -> Any:
        return ir.TensorBox.create(CutlassGemm(self.layout, self.input_nodes, self._spec))
