"""Puts a fused kernel that has won into the graph, and lowers it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Graph

from ...core.decision import Decision
from ...core.layouts import Layout
from ...core.problem import Gpu
from ...core.settings import Search
from ...runtime.table import Table
from ...store.recall import is_offered
from ..gemm import describe
from ..graph_state import GraphState
from .call import FusedCall
from .flow import is_fusible, layout_of, value_of
from .regions import Region


def rewrite(graph: Graph, region: Region, decision: Decision, gpu: Gpu, search: Search) -> None:
    """The new node may come before its inputs, so the graph must be sorted afterwards."""
    first = region.products.gemms[0].node
    with graph.inserting_before(first):
        fused = graph.call_function(_lowering(region, decision, gpu, search), (*region.inputs,))
        fused.meta = {**first.meta, "val": tuple(map(value_of, region.written))}
        for index, old in enumerate(region.written):
            new = graph.call_function(operator.getitem, (fused, index))
            new.meta = dict(old.meta)
            old.replace_all_uses_with(new)
            if old in (strides := V.graph.user_visible_output_strides):
                strides[new] = strides[old]


def erase_replaced(graph: Graph, regions: Sequence[Region]) -> None:
    """Once all are rewritten, since what one leaves unused may be an input of another."""
    gemms = {gemm.node for region in regions for gemm in region.products.gemms}
    waiting = [*gemms, *(member for region in regions for member in region.members)]
    while waiting:
        node = waiting.pop()
        is_unused = not (node._erased or node.users or node.is_impure())
        if is_unused and (node in gemms or is_fusible(node)):
            waiting += node.all_input_nodes
            graph.erase_node(node)


def _lowering(region: Region, decision: Decision, gpu: Gpu, search: Search) -> Callable[..., Any]:
    tuned, candidate = decision.problem, decision.candidate
    assert candidate is not None
    followed_by = tuned.full_epilogue.followed_by
    traced = list(map(layout_of, region.inputs))
    written = list(map(value_of, region.written))
    sides = enumerate(region.sides, len(region.inputs) - len(region.sides))
    whole_sides = [index for index, side in sides if not side.is_broadcast]

    def cutlass_tune_fused(*boxes: Any) -> list[Any]:
        GraphState.current().add_settled(decision)
        inputs = [_in_memory(box, layout) for box, layout in zip(boxes, traced, strict=True)]
        # Inductor may have padded or moved an input. Mostly the same kernel can still read it.
        found = list(map(_as_lowered, inputs, traced))
        problem = region.problem(found, followed_by)
        can_read = problem and (problem == tuned or is_offered(candidate, problem, gpu, search))
        if not can_read:
            problem = tuned
            inputs = [
                node if has == wanted else _copied(node, wanted)
                for node, has, wanted in zip(inputs, found, traced, strict=True)
            ]
        assert problem is not None

        *others, last = written
        results = [
            lowering.empty_strided(x.shape, None, dtype=x.dtype, device=x.device) for x in others
        ]
        layout = ir.FixedLayout(last.device, last.dtype, list(last.shape))
        table = Table.static(problem, candidate, decision.built_by)
        kernel = FusedCall(layout, inputs, table, whole_sides, results)
        return [*results, ir.TensorBox.create(kernel)]

    cutlass_tune_fused._inductor_lowering_function = True  # type: ignore[attr-defined]
    return cutlass_tune_fused


def _in_memory(box: Any, traced: Layout) -> Any:
    node = ir.ExternKernel.realize_input(box)
    if isinstance(node.get_layout(), ir.FlexibleLayout):
        if 0 in traced.strides:  # a broadcast that Inductor has written out
            ir.as_storage_and_layout(node, freeze=True)
        else:
            ir.as_storage_and_layout(node, freeze=True, exact_strides=traced.strides)
    # A tensor of static shape has symbolic strides if it is part of a growing concatenation.
    return node if describe.is_static(node) else _copied(node, traced)


def _as_lowered(node: Any, traced: Layout) -> Layout:
    strides = describe.strides_of(node)
    return Layout(traced.shape, strides, traced.dtype, describe.is_aligned(node))


def _copied(node: Any, traced: Layout) -> Any:
    copy = ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(node), traced.strides)
    return ir.ExternKernel.realize_input(copy)
