"""Our kernel as one of Inductor's choices, and as a call in its generated code."""

from __future__ import annotations

from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelCaller

from ..runtime import static
from ..system.files import digest


def alias_of(module: str) -> str:
    """The name under which generated code imports one of our modules."""
    return module.replace(".", "_").removeprefix("torch_")


RUNTIME = alias_of(static.__name__)


def write_at_top(wrapper: Any, line: str, module: str = static.__name__) -> None:
    """Put a statement at the top of the generated module, once, with ``module`` imported."""
    while getattr(wrapper, "parent_wrapper", None) is not None:  # a partition or a subgraph
        wrapper = wrapper.parent_wrapper
    wrapper.add_import_once(f"import {module} as {alias_of(module)}")
    wrapper.add_import_once(line)


class CutlassGemm(ir.ExternKernelOut):
    """``runner`` is the class that generated code makes from ``spec``, and calls."""

    def __init__(self, layout: Any, inputs: list[Any], runner: type, spec: str) -> None:
        name = f"cutlass_tune_{digest(spec)[:10]}"
        super().__init__(layout, inputs, python_kernel_name=name)
        self._module = runner.__module__
        self._definition = f"{name} = {alias_of(self._module)}.{runner.__name__}({spec!r})"

    def define(self, wrapper: Any) -> None:
        write_at_top(wrapper, self._definition, self._module)

    def codegen(self, wrapper: Any) -> None:
        self.define(wrapper)
        super().codegen(wrapper)


class CutlassChoice(ExternKernelCaller):
    """An ``ExternKernelCaller``, because Inductor hands only those the operands' own views."""

    def __init__(
        self, name: str, runner: type, spec: str, input_nodes: list[Any], layout: Any
    ) -> None:
        # The parent's constructor wants a function in Inductor's own table of library kernels.
        ir.ChoiceCaller.__init__(self, name, input_nodes, layout, name)
        self.has_out_variant = True
        self._runner, self._spec = runner, spec

    def __str__(self) -> str:
        return f"CutlassChoice({self.description})"

    def hash_key(self) -> str:
        return self._spec

    def to_callable(self) -> Any:
        return self._runner(self._spec)

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "cutlass_tune", "kernel_call_name": self.name}

    def output_node(self) -> Any:
        call = CutlassGemm(self.layout, self.input_nodes, self._runner, self._spec)
        return ir.TensorBox.create(call)
