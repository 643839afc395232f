"""Lowers and schedules graphs of fake CUDA tensors, where Triton has templates. Nothing is run."""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.source import LocalSource
from torch._inductor import config as inductor
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.select_algorithm import TritonTemplateCaller
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import torch_cutlass_tune as tune
from tests.search.recorded import RecordedBench, RecordedScreen
from torch_cutlass_tune.core.decision import Candidate
from torch_cutlass_tune.lowering.gemm import deferred, rivals
from torch_cutlass_tune.profiler import bench
from torch_cutlass_tune.profiler.workload import Workload
from torch_cutlass_tune.system import devices
from torch_cutlass_tune.tuning import tuner

CARD = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


@pytest.fixture
def lower(stand_in, monkeypatch):
    pytest.importorskip("triton", reason="Triton's templates come with a CUDA build of torch")
    if torch.cuda.is_available():
        pytest.skip("test_compile_gpu.py covers this on the real GPU")
    for owner in (torch.cuda, CudaInterface):
        monkeypatch.setattr(owner, "get_device_properties", lambda *_: CARD)
        monkeypatch.setattr(owner, "current_device", lambda: 0)
    monkeypatch.setattr("torch._inductor.scheduler.has_triton", lambda *_, **__: True)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "stand-in")
    monkeypatch.setattr(devices, "is_capturing", lambda: False)
    monkeypatch.setattr(TritonTemplateCaller, "precompile", lambda _: None)
    monkeypatch.setattr(rivals, "runner", lambda _: SimpleNamespace(bind=lambda _: None))
    monkeypatch.setattr(Workload, "make_sets", lambda *_: [None])
    monkeypatch.setattr(deferred.benchmarker, "benchmark_gpu", lambda _: 1.0)
    monkeypatch.setattr(Scheduler, "benchmark_fused_nodes", lambda *_: (0.004, ""))
    monkeypatch.setattr(Scheduler, "compile_kernel", lambda *_, **__: (None, None))
    monkeypatch.setattr(Scheduler, "_asserts_need_real_inputs", lambda *_: False, raising=False)

    def lower(
        function,
        *,
        cutlass,
        aten,
        triton,
        fused=1000.0,
        wholes=None,
        size=64,
        dynamic=False,
        **settings,
    ):
        """The generated code, given each backend's time in microseconds.

        ``fused`` is that of a fusion of Inductor's. ``wholes`` has those of our own contest of
        fusions, which is only held with it.
        """
        times = {"aten": aten, "triton": triton}

        def time_of(contestant):
            if "_fused_" in str(contestant) or "+ pointwise" in str(contestant):
                return wholes["fused" if isinstance(contestant, Candidate) else contestant.backend]
            return cutlass if isinstance(contestant, Candidate) else times[contestant.backend]

        monkeypatch.setattr(tuner, "WorkerScreen", lambda *_: RecordedScreen(time_of))
        monkeypatch.setattr(bench, "GpuBench", lambda *_: RecordedBench(time_of))
        monkeypatch.setattr(Scheduler, "benchmark_codegened_module", lambda *_: (fused / 1000, ""))
        shape_env = ShapeEnv()
        with FakeTensorMode(shape_env=shape_env) as mode:
            inputs = [torch.empty(size, size, dtype=torch.bfloat16, device="cuda:0") for _ in "ab"]
            if dynamic:
                symbol = shape_env.create_symbol(40, LocalSource("m"), DimDynamic.DYNAMIC)
                rows = shape_env.create_symintnode(symbol, hint=40)
                inputs[0] = inputs[0].new_empty(rows, size)
            module = make_fx(lambda a, b: (function(a, b),))(*inputs)
        with (
            inductor.patch(
                max_autotune=True,
                max_autotune_gemm_backends="ATEN,TRITON",
                cutlass_tune_fuse_epilogues=wholes is not None,
            ),
            inductor.patch(settings),
            V.set_fake_mode(mode),
            V.set_debug_handler(DebugContext()),
        ):
            graph = GraphLowering(module, inputs, shape_env=shape_env, is_inference=True)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*inputs)
                assert tune.decisions() == []
                code, _ = graph.codegen()
        return code.value

    return lower


CALLS = {"cutlass": '"epilogue":null', "aten": "extern_kernels.mm(", "triton": "def triton_tem_"}
