"""Which of a graph's buffers a kernel of ours may write over: only those that the graph owns."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.graph import SubgraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

# The graph's code allocates what these write. Any other op returns a tensor of its own choosing,
# which may be an argument, as from a loop that runs no step, or one that the op keeps.
_ALLOCATED = (ir.ComputedBuffer, ir.TemplateBuffer, ir.ExternKernelOut)


def disown_inputs(lowering: Any) -> None:
    """Call it before a graph is lowered: a nested graph only borrows its inputs.

    A backward graph is given some of its inputs to keep, by their positions. Inductor applies those
    positions to nested regions, branches and loop bodies too, where they name other tensors.
    """
    if isinstance(lowering, SubgraphLowering):
        lowering.bw_donated_idxs = None


def placement(node: Node) -> tuple[object, object]:
    """The stream and the memory pool that the user has put it in, if any."""
    annotations = node.meta.get("custom", {})
    return annotations.get("stream"), annotations.get("mempool")


def is_annotated(graph: Any) -> bool:
    """With several streams or memory pools, the order of the code does not say what has ended."""
    return any(placement(node) != (None, None) for node in graph.graph.nodes)


def is_owned(buffer: Any) -> bool:
    """Whether the current graph made the buffer or was given it, and nothing else can hold it."""
    scheduler, name = V.graph.scheduler, buffer.get_name()
    if isinstance(buffer, ir.DonatedBuffer) and not _shares_memory_with_an_input(name):
        users = scheduler.name_to_donated_buffer[name].users
    elif isinstance(buffer, _ALLOCATED) and scheduler.name_to_buf[name].can_free():
        users = scheduler.name_to_buf[name].users
    else:
        return False
    return not any(_may_keep_its_inputs(getattr(user.node, "node", None)) for user in users)


def _shares_memory_with_an_input(name: str) -> bool:
    storages = {
        node.target: StorageWeakRef(value.untyped_storage())
        for node in V.graph.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.layout == torch.strided
    }
    return name not in storages or storages.pop(name) in storages.values()


def _may_keep_its_inputs(operation: Any) -> bool:
    """A nested graph can return an input without saying so, and a custom op can store one."""
    if operation is None or isinstance(operation, (*_ALLOCATED, ir.NopKernel)):
        return False
    return getattr(getattr(operation, "op_overload", None), "namespace", None) != "aten"
