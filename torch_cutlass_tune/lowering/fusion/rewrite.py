"""Puts a fused kernel that has won into the graph, and lowers it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from ...core.decision import Decision
from ...core.layouts import Layout
from ...core.problem import Gpu
from ...core.settings import Search
from ...runtime.table import Table
from ...store.recall import is_offered
from ..gemm import describe
from ..graph_state import GraphState
from ..nodes import Unfused
from ..symbols import Size, simplified, strides_of
from .call import FusedCall
from .excerpt import Excerpt
from .flow import IN_GEMM, erase_unused, is_fusible, layout_of, shape_of, substitute, value_of
from .regions import Region

Lowering = Callable[..., list[Any]]
"""From a region's inputs to what it writes, as Inductor's IR."""


def rewrite(graph: Graph, winners: Mapping[Region, Lowering]) -> None:
    """All at once, since one region's inputs may be what another replaces or leaves unused."""
    replaced = {}
    for region, lower in winners.items():
        lower._inductor_lowering_function = True  # type: ignore[attr-defined]
        with graph.inserting_before(anchor := region.gemms[0].anchor):
            fused = graph.call_function(lower, (*region.inputs,))
            fused.meta = {**anchor.meta, "val": tuple(map(value_of, region.written))}
            for index, old in enumerate(region.written):
                replaced[old] = graph.call_function(operator.getitem, (fused, index))
                replaced[old].meta = dict(old.meta)
    for old, new in replaced.items():
        substitute(old, new)
    gemms = {gemm.node for region in winners for gemm in region.gemms}
    members = (member for region in winners for member in region.members)
    erase_unused([*gemms, *members], lambda x: x in gemms or IN_GEMM in x.meta or is_fusible(x))
    stable_topological_sort(graph)  # a new node may have come before its inputs


def lowering_of_static(region: Region, decision: Decision, gpu: Gpu, search: Search) -> Lowering:
    tuned, candidate = decision.problem, decision.candidate
    assert candidate is not None
    followed_by = tuned.full_epilogue.followed_by
    traced = list(map(layout_of, region.inputs))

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
        return _call(region, inputs, Table.static(problem, candidate, decision.built_by))

    return cutlass_tune_fused


def lowering_of_dynamic(
    region: Region,
    table: Table,
    example: Decision,
    listed: Sequence[Decision],
    unfused: Excerpt,
    source: str,
) -> Lowering:
    """``source`` is ``unfused``, compiled. Both forms take their inputs as those were traced."""
    sizes, code = region.traced_problem().sizes, Unfused(unfused.graph, unfused.symbols, source)
    # Unfused code would first copy a side that is written over. With one output, not writing over
    # it takes no more memory than Inductor does.
    is_always_fused = all(bucket.candidate for bucket in table.buckets)
    in_place = is_always_fused or len(region.written) > 1

    def cutlass_tune_fused(*boxes: Any) -> list[Any]:
        GraphState.current().add_settled(example, listed)
        inputs = [_as_traced(box, node) for box, node in zip(boxes, region.inputs, strict=True)]
        return _call(region, inputs, table, sizes, code, in_place=in_place)

    return cutlass_tune_fused


def _call(
    region: Region,
    inputs: list[Any],
    table: Table,
    sizes: tuple[Size, ...] = (),
    unfused: Unfused | None = None,
    *,
    in_place: bool = True,
) -> list[Any]:
    *others, (shape, last) = ((list(shape_of(x)), value_of(x)) for x in region.written)
    results = [lowering.empty_strided(s, None, dtype=x.dtype, device=x.device) for s, x in others]
    whole_sides = region.whole_sides if in_place else []
    layout = ir.FixedLayout(last.device, last.dtype, shape)
    kernel = FusedCall(layout, inputs, table, sizes, unfused, whole_sides, results)
    return [*results, ir.TensorBox.create(kernel)]


def _as_traced(box: Any, traced: Node) -> Any:
    node, wanted = ir.ExternKernel.realize_input(box), layout_of(traced)
    node = ir.ExternKernel.require_exact_strides(node, value_of(traced).stride())
    node = ir.ExternKernel.realize_input(node)
    # Inductor is content with strides that agree in the example.
    found = strides_of(wanted.shape, map(simplified, node.get_stride()))
    triples = zip(wanted.shape, found, wanted.strides, strict=True)
    return node if all(size == 1 or x == y for size, x, y in triples) else _copied(node, wanted)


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
