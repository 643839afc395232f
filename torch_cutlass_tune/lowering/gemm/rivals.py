"""Runs stock Inductor's choices under our timer."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.subgraph import SubgraphChoiceCaller
from torch._inductor.select_algorithm import ExternKernelCaller, TritonTemplateCaller

from ...core.problem import Problem
from ...core.settings import Search
from ...profiler.operands import OperandSet
from ...profiler.workload import RivalRunner
from ...search.runoff import Rival
from ...system import switches
from .describe import view_of


def refusal(choices: list[Any]) -> str | None:
    for choice in choices:
        if not isinstance(choice, ExternKernelCaller | TritonTemplateCaller | SubgraphChoiceCaller):
            return f"our timer cannot run a rival of type {type(choice).__name__}"
    return None


def permitted(choices: list[Any], problem: Problem, search: Search) -> list[Any]:
    """Less those that ignore a switch which ATen obeys, so that no timing can undo the switch."""
    if problem.dtype == "float32" and switches.is_tf32_overridden():
        return [choice for choice in choices if isinstance(choice, ExternKernelCaller)] or choices
    if problem.dtype in search.unsplit_dtypes:
        return [choice for choice in choices if not choice.name.startswith("decompose_k")]
    return choices


def by_name(choices: list[Any]) -> dict[Rival, Any]:
    """The choices under names that are the same in every process."""
    named = {}
    for choice in choices:
        if isinstance(choice, ExternKernelCaller):
            named[Rival("aten", f"aten {choice.name}")] = choice
        else:
            uncounted = re.sub(r"_\d+$", "", choice.name)
            # It is there for every dtype, and where it matters the problem says the same.
            description = re.sub(r"ALLOW_TF32=\w+(, )?", "", choice.description)
            named[Rival("triton", f"{uncounted} {description}")] = choice
    return named


def runner(choice: Any) -> RivalRunner:
    views = tuple(view_of(node) for node in choice.input_nodes)

    def bind(operands: OperandSet) -> Callable[[], object]:
        if isinstance(choice, TritonTemplateCaller):
            # A template takes each whole buffer once: strides and offsets are in its code.
            buffers = {view.buffer: operands.buffers[view.buffer] for view in views}
            return choice.bmreq.make_run_fn(*buffers.values(), out=operands.out)
        tensors = [operands.tensor(view) for view in views]
        if isinstance(choice, ExternKernelCaller):
            out = {"out": operands.out} if choice.has_out_variant else {}
            return functools.partial(choice.to_callable(), *tensors, **out)
        if choice._compiled_module is None:
            choice._compiled_module = choice._compile_for_benchmarking()
        return lambda: choice._compiled_module.call([*choice.sym_input_values, *tensors])

    return RivalRunner(views, bind)
