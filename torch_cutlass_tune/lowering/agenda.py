"""Tunes a graph's GEMMs and fusions before it is lowered, the heaviest first.

With dynamic shapes, all of them are tuned at the example's size before any at another. All builds
start at once, so each problem is timed while the next ones build. Lowering then finds the decisions
made. A GEMM that Inductor lays out otherwise than it was traced is tuned when it comes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from ..core.problem import Gpu
from ..profiler import progress
from ..system import devices
from ..system.deadline import spending
from ..system.journal import warn_once
from . import fusion
from .caches import compile_settings
from .contest import Contest
from .fusion import Fusion, indices, outcome, plain_forms, reductions, unrolling
from .fusion.alternatives import lowered
from .fusion.excerpt import Excerpt
from .fusion.flow import value_of
from .fusion.gemms import GemmNode, is_gemm
from .fusion.routing import GROUPED, skipped
from .gemm import describe
from .graph_state import GraphState
from .pins import MARK, Pin
from .ranges import Range

_Entry = Fusion | GemmNode


class _Turn(NamedTuple):
    distance: int
    """How many of its entry's buckets are nearer the example."""
    entry: _Entry
    contest: Contest


def tune_ahead(lowering: Any) -> None:
    """``lowering`` is the current ``GraphLowering``, which has not run yet."""
    if not describe.is_autotuning() or getattr(config, "fallback_by_default", False):
        return
    if describe.compile_refusal():
        return
    graph = lowering.graph
    plain_forms.write_out(graph)
    used = {value_of(node).device for node in graph.nodes if is_gemm(node)}
    gpus = {device: card for device in used if isinstance(card := devices.gpu_of(device), Gpu)}
    if not gpus:
        return
    if GraphState.current().is_lent:
        _tune_rival(lowering, gpus)
        return
    try:
        indices.prepare(graph, fuses=bool(compile_settings().fuse_epilogues))
    except Exception as error:  # any pass may have written the graph, and it computes the same
        warn_once(f"a graph's indexing could not be read, so it is not fused: {error!r}")
    # Those whose codes none of our kernels can read need no contest.
    reductions.write([x.node for x in reductions.among(_gemms_on(graph, gpus)) if not x.weight])
    nodes = _gemms_on(graph, gpus)
    grouped = [node for node in nodes if node.target in GROUPED]
    sums = unrolling.sums_after(grouped) if compile_settings().fuse_epilogues else []
    fusions = _tune(lowering, nodes, gpus, weighs=True)
    # Those that are still in the graph have lost, and get another try in a simpler form.
    again = {gemm.node for found in fusions if found.has_second_try for gemm in found.gemms}
    _tune(lowering, [node for node in graph.nodes if node in again], gpus, weighs=False)
    reductions.write([x.node for x in reductions.among(_gemms_on(graph, gpus))])
    unrolling.unroll(sums)


def _gemms_on(graph: Graph, gpus: Mapping[torch.device, Gpu]) -> list[Node]:
    return [node for node in graph.nodes if is_gemm(node) and value_of(node).device in gpus]


def _tune_rival(lowering: Any, gpus: Mapping[torch.device, Gpu]) -> None:
    """In the rival of a kernel that moves rows, tunes the kernel that does not."""
    indices.trust_inputs(lowering.graph)
    nodes = [node for node in lowering.graph.nodes if node.target in GROUPED and MARK in node.meta]
    _tune(lowering, nodes, gpus, weighs=False)
    for node in nodes:  # if one is left the rival fails, so Inductor need not tune it
        node.meta["should_fallback"] = True


def _tune(
    lowering: Any, nodes: Sequence[Node], gpus: Mapping[torch.device, Gpu], *, weighs: bool
) -> list[Fusion]:
    """Unless it ``weighs`` these GEMMs, their shares of the graph are known already."""
    if not nodes:
        return []
    state, settings = GraphState.current(), compile_settings()
    gemms = list(filter(None, map(GemmNode.of, nodes)))
    for node in nodes:
        if decision := skipped(node):
            node.meta[MARK] = Pin(contest=decision)
            state.add_settled(decision)
    for decision in filter(None, (gemm.declined for gemm in gemms)):
        state.add_settled(decision)
    may_fuse = settings.fuse_epilogues or any(gemm.needs_region for gemm in gemms)
    fusions = fusion.find(lowering.graph, gemms, gpus, settings) if may_fuse else []
    in_regions = {gemm.node for found in fusions for gemm in found.gemms}
    plain = [x for x in gemms if x.node not in in_regions]
    for found in fusions if weighs else ():
        for region in found.regions:
            state.shares.add(found.example, [gemm.example for gemm in region.gemms])
    for gemm in plain if weighs else ():
        state.shares.add(gemm.example)

    tunes_plain_ahead = len(state.shares) > 1 and not settings.why_not_tuning
    entries: list[_Entry] = [*fusions, *(_distinct(plain) if tunes_plain_ahead else ())]
    entries.sort(key=lambda entry: -state.shares.of(entry.example))
    ranges = {entry: _range_of(entry) for entry in entries}
    waiting = _started(ranges)
    undecided = {x.entry for x in waiting if x.contest.has_rivals_to_meet}
    meeting = [x for x in entries if isinstance(x, Fusion) and x in undecided]
    if tunes_plain_ahead:  # behind all others, the builds of the GEMMs that fusions may meet
        _started(_unfused(x for x in meeting if x.is_static))
    if settings.total_time_limit_s is None:  # under a limit, the time goes to the searches first
        for found in meeting:
            found.start_compiling(next(iter(ranges[found].requests.values())).workload)

    with progress.bar(state.steps_left):
        while waiting:
            _, entry, contest = waiting.pop(0)
            contest.decision()
            if isinstance(entry, Fusion) and outcome.is_dropped(entry, contest):
                ranges[entry] = Range.static(contest.request)
                is_last_try = tunes_plain_ahead and not entry.has_second_try
                waiting = [turn for turn in waiting if turn.entry is not entry]
                waiting += _started(_unfused([entry] if is_last_try else []))
                waiting.sort(key=lambda turn: turn.distance)
    outcome.apply(lowering, {found: ranges[found] for found in fusions}, settings)
    return fusions


def _started(ranges: Mapping[Any, Range]) -> list[_Turn]:
    requests = [
        (distance, entry, request)
        for entry, sizes in ranges.items()
        for distance, request in enumerate(sizes.requests.values())
    ]
    requests.sort(key=lambda request: request[0])
    return [_Turn(distance, entry, Contest(request)) for distance, entry, request in requests]


def _distinct(gemms: Iterable[GemmNode]) -> Iterable[GemmNode]:
    return {gemm.problem: gemm for gemm in gemms if reductions.stays_a_gemm(gemm)}.values()


def _unfused(fusions: Iterable[Fusion]) -> dict[GemmNode, Range]:
    gemms = _distinct(gemm for found in fusions for gemm in found.gemms if not gemm.experts)
    return {gemm: _range_of(gemm) for gemm in gemms}


def _range_of(entry: _Entry) -> Range:
    """A GEMM's comes from lowering a copy, since only that shows Inductor's choices."""
    if isinstance(entry, Fusion):
        sizes = entry.range(compile_settings())
        # A compile that dropped it has stored no further bucket, and had another order.
        stored = sizes.stored() if entry.may_be_dropped else ()
        lost = (Range.static(x) for x in stored if outcome.is_dropped(entry, Contest(x)))
        return next(lost, sizes)
    # Inductor raises many kinds of error. It meets them again in the user's graph.
    with (
        contextlib.suppress(Exception),
        spending(),
        lowered(Excerpt.of(entry.node), is_preview=True) as (_, state),
    ):
        return state.previews[0]
    return Range({})
