"""Real kernels that misbehave, and what tuning leaves behind, on the GPU."""

import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from typer.testing import CliRunner

import torch_cutlass_tune as tune
from tests.helpers import run_python
from torch_cutlass_tune import store
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels.cute import CuteFamily
from torch_cutlass_tune.profiler import screen, worker
from torch_cutlass_tune.runtime import library
from torch_cutlass_tune.search import generator
from torch_cutlass_tune.system import devices

from .test_compile_gpu import NO_GRAPHS, _only_ours, check, check_ours, new  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("enabled")]

M, N, K = 512, 512, 256
_GEMM = "gemm<C, TileScheduler<C>, PipelinedLoop<C>, Finish>(params);"
_ONE_THREAD = "if (blockIdx.x == 0 && threadIdx.x == 0)"
_OUT = "(*reinterpret_cast<short* const*>(&params.out))"  # a tensor map starts with its address
_SPIN = "for (int i = 0; i < 30000; ++i) __nanosleep(1000000);"  # about 30 s, and at most 60

FAULTS = {
    "trap": ("crash", _GEMM, f"{_ONE_THREAD} __trap(); {_GEMM}"),
    "illegal access": ("crash", _GEMM, f"{_ONE_THREAD} *(volatile int*)8 = 1; {_GEMM}"),
    "spin": ("timeout", _GEMM, f"{_ONE_THREAD} {_SPIN} {_GEMM}"),
    "guard band": ("out_of_bounds", _GEMM, f"{_ONE_THREAD} {_OUT}[{M * N}] = 0; {_GEMM}"),
    "wrong": ("wrong_result", "F32BF16BF16", "F32F16F16"),
    "unwritten": ("wrong_result", _GEMM, f"if (blockIdx.x < 2) return; {_GEMM}"),
}


def faulty(source, fault):
    _, old, text = FAULTS[fault]
    assert old in source.text
    return replace(source, text=source.text.replace(old, text))


def spoil(monkeypatch, fault, is_spoilt):
    stock = CuteFamily.source

    def source(self, kernel, problem):
        sound = stock(self, kernel, problem)
        return faulty(sound, fault) if is_spoilt(kernel) else sound

    monkeypatch.setattr(CuteFamily, "source", source)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_rejected_and_the_next_takes_its_place(fault, monkeypatch):
    gpu = devices.gpu_of(torch.device("cuda", 0))
    favourite = generator.rank(Problem.linear(M, N, K), gpu, Search())[0]
    spoil(monkeypatch, fault, lambda kernel: kernel == favourite.kernel)
    if fault != "spin":  # on a card that other tests share, a crash can take seconds to report
        monkeypatch.setattr(screen, "TIMEOUT_S", 60)
    with inductor.patch(cutlass_max_profiling_configs=1):
        (decision,) = check(F.linear, new(M, K), new(N, K))
    assert [(f.name, f.kind) for f in decision.failures] == [(str(favourite), FAULTS[fault][0])]
    assert (decision.winner, len(decision.measured)) == ("cutlass", 1)
    assert decision.candidate.kernel != favourite.kernel


@pytest.mark.parametrize("fault", ["wrong", "unwritten"])
def test_faulty_fused_kernels_leave_the_gemm_to_a_plain_one(fault, monkeypatch):
    spoil(monkeypatch, fault, lambda kernel: "_fused_" in kernel)
    with inductor.patch(cutlass_max_profiling_configs=1, cutlass_tune_fuse_epilogues="always"):
        (decision,) = check(lambda x, w: F.linear(x, w).relu(), new(M, K), new(N, K))
    assert {failure.kind for failure in decision.failures} == {"wrong_result"}
    assert (decision.winner, decision.fused) == ("cutlass", ())


def test_if_every_kernel_traps_the_compile_succeeds_on_aten(monkeypatch):
    spoil(monkeypatch, "trap", lambda kernel: True)
    with inductor.patch(cutlass_max_profiling_configs=1):
        (decision,) = check(F.linear, new(M, K), new(N, K))
    assert (decision.winner, [f.kind for f in decision.failures]) == (None, ["crash"] * 5)


def test_tuning_leaves_the_tensors_alone_and_gives_its_memory_back():
    def tuned(m):
        torch.compiler.reset()
        gc.collect()
        x, w = new(m, 1024), new(1024, 1024)
        copies = x.clone(), w.clone()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        torch.compile(F.linear, mode=NO_GRAPHS)(x, w)
        after = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        assert all(map(torch.equal, (x, w), copies))
        return after[0] - before[0], after[1] - before[1]

    with inductor.patch(max_autotune_gemm_backends="ATEN"):
        library.initialise(torch.device("cuda", 0))
        tuned(1024)  # cuBLAS keeps a workspace for each stream that it has run on
        allocated, reserved = tuned(2048)
    assert [len(decision.measured) for decision in tune.decisions()] == [2, 2]
    assert allocated == 0
    assert reserved <= 22 * 2**20  # the result's block; the operands took 100 MiB
    assert worker.shared.stop() is None


@pytest.mark.parametrize(
    ("size", "left_mib"), [(2048, 200), (24576, 1500)], ids=["for a context", "for the operands"]
)
@pytest.mark.whole_card
def test_with_too_little_memory_the_stock_path_runs(size, left_mib, caplog):
    x, w = new(size, 256), new(size, 256)
    compiled = torch.compile(F.linear, mode=NO_GRAPHS)
    F.linear(x[:8], w)
    torch.cuda.empty_cache()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - left_mib * 2**20, dtype=torch.uint8, device=0)
    try:
        compiled(x, w)
    finally:
        del hog
        torch.cuda.empty_cache()
    (decision,) = tune.decisions()
    assert decision.source == "skipped"
    assert re.search("not enough free GPU memory|second CUDA context", caplog.text)


def test_reserved_sms_are_left_out_of_the_key_and_the_grid(cache_dir):
    usable = devices.gpu_of(torch.device("cuda", 0)).sms - 32
    torch._C._set_sm_carveout_experimental(32)
    try:
        check_ours(F.linear, x := new(4096, 256), x)
        compiled = torch.compile(F.linear, mode=NO_GRAPHS, dynamic=False)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            compiled(x, x)
            torch.cuda.synchronize()
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert [entry.key.sms for entry in store.recent_entries(cache_dir)] == [usable]
    profile.export_chrome_trace(str(trace := cache_dir / "trace.json"))
    events = json.loads(trace.read_text())["traceEvents"]
    grids = [e["args"]["grid"] for e in events if e.get("name", "").startswith("cutlass_tune_cute")]
    assert grids == [[usable, 1, 1]]


_SCRIPT = """
    import json, multiprocessing
    from tests.helpers import tune_and_check_an_mm
    def work():
        decision = tune_and_check_an_mm()
        print(json.dumps([decision.source, decision.choice]), flush=True)
"""
_ONLY_OURS = {
    "TORCHINDUCTOR_CUTLASS_TUNE_STOCK_FALLBACK": "0",
    "TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS": "3",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "ATEN",
}


def test_processes_that_start_together_tune_once_and_agree():
    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(run_python, f"{_SCRIPT}    work()", **_ONLY_OURS) for _ in range(4)]
    results = [json.loads(run.result().splitlines()[-1]) for run in runs]
    assert sorted(source for source, _ in results) == ["stored"] * 3 + ["tuned"]
    assert len({choice for _, choice in results}) == 1


def test_a_daemonic_process_can_tune():
    start = """\
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join()
    """
    assert json.loads(run_python(_SCRIPT + start, **_ONLY_OURS))[0] == "tuned"


def test_the_benchmark_command_keeps_to_the_settings(tmp_path, monkeypatch):
    from torch_cutlass_tune.offline.workloads import Case

    cases = [Case("small", "linear", 1, M, N, K)]
    monkeypatch.setattr("torch_cutlass_tune.cli.bench.load_cases", lambda: cases)
    path = tmp_path / "results.json"

    def bench(**changes):
        with inductor.patch(max_autotune_gemm_backends="ATEN", **changes):
            return CliRunner().invoke(app, f"bench --arm ours --json {path}")

    def decision_of(result):
        assert result.exit_code == 0, result.exception
        return json.loads(path.read_text())["cases"][0]["arms"]["ours"]["decisions"][0]

    failed = bench(cutlass_tune_on_miss="error")
    assert failed.exit_code == 1
    assert failed.stderr.startswith(f"cutlass-tune: mm {M}x{N}x{K}")
    assert decision_of(bench(cutlass_tune_on_miss="fallback"))["source"] == "skipped"
    finalists = decision_of(bench(cutlass_tune_stock_fallback=False))["finalists"]
    assert {finalist["backend"] for finalist in finalists} == {"cutlass"}
