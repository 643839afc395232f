"""Holds the contest of a recorded GEMM, through the code that a compile would hold it with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..core.calls import OPS, Call
from ..core.decision import Decision
from ..core.layouts import Layout
from ..core.problem import Gpu
from ..profiler.operands import View
from ..store.record import Fusion, Item
from ..system import devices, switches
from ..tuning import processes
from .caches import compile_settings
from .contest import Contest, Request
from .fusion.programs import excerpt_of
from .fusion.request import FusionRequest, outcome_of
from .gemm import dynamic
from .graph_state import GraphState

aten = torch.ops.aten

_WEIGHS_FUSIONS = ("benchmark_epilogue_fusion", "benchmark_template_fusion")


def hold(item: Item, device: torch.device) -> list[Decision]:
    """The decisions for the item itself. No code is generated for it."""
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    with _as_recorded(item), V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()):
        gpu = devices.gpu_of(device)
        assert isinstance(gpu, Gpu)
        graph = Graph()
        tensors = _placeholders(graph, [*item.operands.values()], device)
        is_lowered = item.call is not None and not item.is_bucket
        graph.output((_call(graph, item, tensors),) if is_lowered else ())
        examples = [node.meta["val"] for node in tensors]
        lowering = GraphLowering(
            GraphModule({}, graph), examples, shape_env=fake_mode.shape_env, is_inference=True
        )
        try:
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                if item.fusion is not None:
                    fusion = _fusion(item, item.fusion, device)
                    request = fusion.request(
                        gpu, compile_settings(), {} if item.is_bucket else None
                    )
                    return [outcome_of(Contest(request).decision())]
                if item.call is not None and item.is_bucket:
                    return [_bucket(item, item.call, gpu, device)]
                lowering.run(*examples)
                return GraphState.current().decisions()
        finally:
            processes.release()


@contextlib.contextmanager
def _as_recorded(item: Item) -> Iterator[None]:
    # Without the weighing of Triton's fusions, a contest is held as its GEMM is lowered.
    weighing = [name for name in config._config if name in _WEIGHS_FUSIONS]
    settings = {
        "max_autotune": False,
        "max_autotune_gemm": item.max_autotune,
        "max_autotune_gemm_backends": item.backends,
        "cutlass_tune_always": True,
        "cutlass_tune_enabled": True,
        **dict.fromkeys(weighing, False),
        **({} if item.fusion else {"cutlass_tune_fuse_epilogues": False}),
    }
    matmul = torch.backends.cuda.matmul
    precision, reserved = matmul.fp32_precision, devices.reserved_sms()
    allows_tf32 = item.call.allows_tf32 if item.call else item.problem.tf32
    try:
        matmul.fp32_precision = "tf32" if allows_tf32 else "ieee"
        devices.reserve_sms(item.reserved_sms)
        with config.patch(settings), torch.no_grad(), switches.without_splits(item.unsplit_dtypes):
            yield
    finally:
        matmul.fp32_precision = precision
        devices.reserve_sms(reserved)


def _view(name: str, layout: Layout) -> View:
    return View(name, layout.shape, layout.strides, int(not layout.aligned), layout.dtype)


def _placeholders(graph: Graph, layouts: Sequence[Layout], device: torch.device) -> list[Node]:
    nodes = []
    for place, layout in enumerate(layouts):
        nodes.append(graph.placeholder(f"tensor_{place}"))
        view, dtype = _view("", layout), vars(torch).get(layout.dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"there is no dtype {layout.dtype!r}")
        with V.fake_mode:
            memory = torch.empty(view.end, dtype=dtype, device=device)
            nodes[-1].meta["val"] = memory.as_strided(view.shape, view.strides, view.offset)
    return nodes


def _call(graph: Graph, item: Item, tensors: list[Node]) -> Node:
    call, by_role = item.call, dict(zip(item.operands, tensors, strict=True))
    assert call is not None
    op, out_dtype = OPS[call.op], getattr(torch, call.out_dtype)
    target = getattr(aten, op.name).default
    args: list[Any] = list(map(by_role.get, op.arguments))
    kwargs = {name: x for name in ("alpha", "beta") if (x := getattr(call, name)) != 1}
    if call.op == "scaled_mm":
        args += [None, out_dtype, call.fast_accum]
    elif (bias := by_role.get("bias")) and item.bias_is_vector and bias.meta["val"].dim() == 2:
        with V.fake_mode:
            bias.meta["val"] = bias.meta["val"][0]
    elif call.op in ("mm", "bmm") and call.out_dtype != item.problem.dtype:
        target, args = getattr(aten, op.name).dtype, [*args, out_dtype]
    node = graph.call_function(target, tuple(args), kwargs)
    ((shape, _),) = item.problem.outputs()
    with V.fake_mode:
        node.meta["val"] = torch.empty(shape, dtype=out_dtype, device=tensors[0].meta["val"].device)
    return node


def _bucket(item: Item, call: Call, gpu: Gpu, device: torch.device) -> Decision:
    settings = compile_settings()
    views = [_view(role, layout) for role, layout in item.operands.items()]
    workload = dynamic.workload_of(call, item.problem, views, gpu, device, settings)
    return Contest(Request(workload, settings)).decision()


def _fusion(item: Item, fusion: Fusion, device: torch.device) -> FusionRequest:
    tensors = _placeholders(Graph(), fusion.tensors, device)

    def excerpt(program: Any, marks: Any) -> Any:
        with V.fake_mode:
            return excerpt_of(program, tensors, device, marks)

    return FusionRequest(
        item.problem,
        [tensors[place] for place in fusion.operands],
        [tensors[place] for place in fusion.written],
        functools.partial(excerpt, fusion.whole),
        excerpt(fusion.sequel, {}),
    )
