"""Proves that a kernel may read its weights before it waits for the kernel before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from .ownership import is_annotated


def are_steady(weights: Iterable[Any], reader: Any, waits: Callable[[Any], bool]) -> bool:
    """While code is generated for ``reader``. ``waits`` says which other calls are like Triton's.

    The weights must be the graph's inputs or constants, which it never writes. What ran before the
    graph, such as an optimiser, may have. So an earlier kernel of the graph must have waited.
    """
    graph, device = V.graph, reader.get_device()
    given = {*graph.graph_inputs, *graph.constants} - {
        *graph.mutated_inputs,
        *graph.mutated_buffers,
    }
    # From torch 2.14, a misaligned input is copied just before its first use.
    given -= {graph.graph_input_names[place] for place in graph.inputs_to_check or ()}
    if not all(weight.get_name() in given for weight in weights) or is_annotated(graph):
        return False
    for step in graph.scheduler.nodes:
        for operation in (part.node for part in step.get_nodes()):
            if operation is reader:
                return False
            is_kernel = isinstance(operation, ir.ComputedBuffer) or waits(operation)
            if is_kernel and operation.get_device() == device and _is_never_empty(operation):
                return True
    return False


def _is_never_empty(operation: Any) -> bool:
    sizes = (
        operation.data.get_size()
        if isinstance(operation, ir.ComputedBuffer)
        else operation.get_size()
    )
    return all(V.graph.sizevars.statically_known_gt(size, 0) for size in sizes)
