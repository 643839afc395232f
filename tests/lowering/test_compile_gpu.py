"""Through torch.compile, on the GPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint
from typer.testing import CliRunner

import torch_cutlass_tune as tune
from tests.helpers import (
    STOCK_FAILS_ON_A_SCALAR_BIAS,
    assert_matches,
    our_kernels_in,
    our_kernels_profiled,
    run_python,
)
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.lowering.backends import DEFAULT_LIST
from torch_cutlass_tune.profiler import workload
from torch_cutlass_tune.system import devices

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("enabled")]

NO_GRAPHS = "max-autotune-no-cudagraphs"


@pytest.fixture(autouse=True)
def _only_ours():
    """Whoever is fastest on a given day, these tests run our kernel."""
    with inductor.patch(max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=2):
        yield


@pytest.fixture(params=["cute", pytest.param("collective", marks=pytest.mark.nvcc)])
def family(request):
    """One collective kernel per GEMM, since each takes a minute to build."""
    cap = 2 if request.param == "cute" else 1
    with inductor.patch(cutlass_tune_families=[request.param], cutlass_max_profiling_configs=cap):
        yield request.param
    assert {m.family for d in tune.decisions() for m in d.measured} <= {request.param}


EACH_FAMILY = pytest.mark.usefixtures("family")
COLLECTIVE = pytest.mark.parametrize(
    "family", [pytest.param("collective", marks=pytest.mark.nvcc)], indirect=True
)


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype, device="cuda")


def chosen():
    return {d.candidate.kernel for d in tune.decisions() if d.winner == "cutlass"}


def check(function, *inputs, roundings=1):
    compiled = torch.compile(function, mode=NO_GRAPHS, dynamic=False)
    assert_matches(compiled(*inputs), function(*(x.double() for x in inputs)), roundings)
    assert our_kernels_in(lambda: compiled(*inputs)) == chosen()
    return tune.decisions()


def check_ours(function, *inputs, roundings=1):
    decisions = check(function, *inputs, roundings=roundings)
    assert {d.winner for d in decisions} == {"cutlass"}, [d.reason for d in decisions]
    assert not any(d.failures for d in decisions)


@EACH_FAMILY
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["tn", "tt", "nn", "nt"])
def test_mm_in_every_layout(layout, dtype):
    a = new(333, 200, dtype=dtype) if layout[0] == "t" else new(203, 328, dtype=dtype).T
    k = a.shape[1]
    b = new(k, 520, dtype=dtype) if layout[1] == "t" else new(520, 208, dtype=dtype)[:, :k].T
    with inductor.patch(shape_padding=False):
        check_ours(lambda a, b: a @ b, a, b)
    assert all(f"_{layout}_" in name for name in chosen())


@EACH_FAMILY
@pytest.mark.parametrize(
    "shape",
    [(520,), (1, 520), (333, 1), (333, 520), pytest.param((), marks=STOCK_FAILS_ON_A_SCALAR_BIAS)],
    ids=str,
)
def test_addmm_with_every_bias(shape):
    def function(bias, a, b):
        return torch.addmm(bias, a, b, alpha=0.5, beta=-2)

    check_ours(function, new(shape), new(333, 200), new(200, 520))


@EACH_FAMILY
def test_bmm_and_baddbmm():
    def function(bias, a, b):
        shared = b[:1].expand_as(b)
        return torch.stack([torch.bmm(a, shared), torch.baddbmm(bias, a, b, alpha=2)])

    check_ours(function, new(3, 1, 264), new(3, 130, 72), new(3, 72, 264))


@EACH_FAMILY
def test_views_of_shared_buffers():
    def function(x):
        q, k = x[:512, :512], x[512:, 512:]
        return torch.cat([q @ k.T, torch.addmm(x[512:, :512], q, q)])

    check_ours(function, new(1024, 1024))


@EACH_FAMILY
@pytest.mark.parametrize("mode", ["max-autotune", NO_GRAPHS])
def test_forward_and_backward(mode):
    model = torch.nn.Sequential(
        torch.nn.Linear(264, 520), torch.nn.Tanh(), torch.nn.Linear(520, 72)
    )
    model.cuda().bfloat16()
    compiled = torch.compile(model, mode=mode)

    def step(module, x):
        module.zero_grad()
        x = x.detach().requires_grad_()
        out = module(x)
        out.square().sum().backward()
        return [t.detach().clone() for t in (out, x.grad, *(p.grad for p in module.parameters()))]

    for _ in range(4):  # warms up, records, then replays
        x = new(4, 90, 264)
        actual = step(compiled, x)
    launched = our_kernels_profiled(lambda: step(compiled, x))
    assert [d.winner for d in tune.decisions()] == ["cutlass"] * 6
    assert launched == chosen()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for ours, expected in zip(actual, step(model.double(), x.double()), strict=True):
        assert (ours.double() - expected).norm() / expected.norm() < 1e-2


@pytest.mark.parametrize("in_subproc", [False, True])
def test_aten_and_triton_are_timed_in_the_same_final(in_subproc):
    def function(x, w, bias):
        return F.linear(x[:, 64:], w, bias)

    with inductor.patch(max_autotune_gemm_backends="ATEN,TRITON", autotune_in_subproc=in_subproc):
        (decision,) = check(function, new(64, 128), new(64, 64), new(64))
    assert {f.backend for f in decision.finalists} == {"aten", "cutlass", "triton"}
    assert all(f.time_us > 0 for f in decision.finalists)
    assert not [f for f in decision.failures if "resource" not in f.detail.lower()]


@pytest.mark.parametrize("gemms", [1, 2], ids=["as it is lowered", "ahead"])
def test_subgraph_rivals_are_timed(gemms):
    def function(a, b):
        return torch.cat([a[: 32 // count] @ b for count in range(1, gemms + 1)])

    with inductor.patch(
        {"max_autotune_gemm_backends": "ATEN,TRITON", "triton.num_decompose_k_splits": 2}
    ):
        decisions = check(function, new(32, 8192), new(8192, 32), roundings=2)
    assert any("decompose_k" in f.name for f in decisions[0].finalists)
    assert tune.stats().timings == 2 * gemms


def test_by_default_a_graph_is_tuned_by_weight_and_triton_gets_only_tiny_gemms():
    def function(x, heavy, light, tiny):
        return x @ heavy.T, x @ light.T, tiny @ tiny.T

    inputs = new(4096, 1024), new(4096, 1024), new(512, 1024), new(64, 64)
    with inductor.patch(
        max_autotune_gemm_backends=DEFAULT_LIST, cutlass_max_profiling_configs=None
    ):
        compiled = torch.compile(function, mode=NO_GRAPHS)
        results = compiled(*inputs)
    for actual, expected in zip(results, function(*(x.double() for x in inputs)), strict=True):
        assert_matches(actual, expected)
    decisions = tune.decisions()
    assert [(d.budget, len(d.measured)) for d in decisions] == [(None, 24), (8, 8), (1, 1)]
    assert tune.stats().timings == 33
    assert ["triton" in {f.backend for f in d.finalists} for d in decisions] == [False, False, True]
    assert our_kernels_in(lambda: compiled(*inputs)) == chosen()


def test_the_bandwidth_is_that_of_some_hopper_card():
    assert 1.5e6 < devices.gpu_of(torch.device("cuda", 0)).bytes_per_us < 5.5e6


@pytest.mark.parametrize("fusion_pays", [False, True])
def test_triton_can_still_fuse_an_epilogue_that_we_cannot(fusion_pays, monkeypatch):
    from torch._inductor.scheduler import Scheduler

    # Makes the outcome certain: our GEMM wins alone, and the fused kernel is free or hopeless.
    def ours_win(finalists):
        return next(f for f in finalists if f.backend == "cutlass"), "rigged"

    monkeypatch.setattr("torch_cutlass_tune.search.runoff.verdict", ours_win)
    monkeypatch.setattr(Scheduler, "benchmark_fused_nodes", lambda *_: (1.0, ""))
    fused_ms = 1e-6 if fusion_pays else 1e6
    monkeypatch.setattr(Scheduler, "benchmark_codegened_module", lambda *_: (fused_ms, ""))
    with inductor.patch(max_autotune_gemm_backends="ATEN,TRITON"):
        (decision,) = check(lambda a, b: (a @ b).asinh(), new(64, 64), new(64, 64), roundings=2)
    assert decision.winner == ("triton" if fusion_pays else "cutlass")


def test_a_cap_of_ten_with_four_swizzles_times_ten():
    with inductor.patch(cutlass_max_profiling_configs=10, cutlass_swizzle_values=[1, 2, 4, 8]):
        check_ours(F.linear, new(4096, 256), new(4096, 256))
    assert len(tune.decisions()[0].measured) == tune.stats().timings == 10


@EACH_FAMILY
def test_tuning_leaves_the_random_state_alone():
    inputs = new(256, 256), new(256, 256)
    before = torch.cuda.get_rng_state(), torch.get_rng_state()
    check_ours(torch.mm, *inputs)
    assert torch.equal(torch.cuda.get_rng_state(), before[0])
    assert torch.equal(torch.get_rng_state(), before[1])


@EACH_FAMILY
def test_inference_mode_and_autocast():
    layer, x = torch.nn.Linear(264, 520).cuda(), new(300, 264, dtype=torch.float32)
    compiled = torch.compile(layer, mode=NO_GRAPHS)
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        actual = compiled(x)
        assert our_kernels_in(lambda: compiled(x)) == chosen() != set()
    rounded = (t.detach().bfloat16().double() for t in (x, layer.weight, layer.bias))
    assert_matches(actual, F.linear(*rounded), roundings=2)


def test_a_lack_of_memory_takes_the_stock_path(monkeypatch):
    monkeypatch.setattr(workload, "make_sets", lambda *_: torch.empty(2**42, device="cuda"))
    with inductor.patch(max_autotune_gemm_backends="ATEN,TRITON"):
        (decision,) = check(lambda a, b: (a @ b).relu(), new(64, 64), new(64, 64))
    assert "memory" in decision.reason


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (lambda: (new(64, 64, dtype=torch.float32),) * 2, "float32"),
        (lambda: (new(64, 1023), new(1023, 64)), "not aligned"),
        (lambda: (new(64, 64), new(1001, 64).T), "not aligned"),
        (lambda: (new(64 * 64 + 1)[1:].view(64, 64), new(64, 64)), "not aligned"),
    ],
    ids=["fp32", "K=1023", "N=1001", "offset"],
)
def test_what_is_not_covered_runs_on_aten_and_says_why(inputs, reason):
    a, b = inputs()
    with inductor.patch(shape_padding=False):
        torch.testing.assert_close(torch.compile(torch.mm, mode=NO_GRAPHS)(a, b), a @ b)
    (decision,) = tune.decisions()
    assert (decision.winner, decision.source) == (None, "skipped")
    assert reason in decision.reason


@EACH_FAMILY
def test_an_aligned_input_at_compile_time_and_a_misaligned_one_later():
    buffer, b = new(256 * 64 + 8), new(64, 256)
    compiled = torch.compile(torch.mm, mode=NO_GRAPHS)
    for a in (buffer[:-8].view(256, 64), buffer[1:-7].view(256, 64)):
        assert_matches(compiled(a, b), a.double() @ b.double())
        assert our_kernels_in(lambda a=a: compiled(a, b)) == chosen() != set()


@COLLECTIVE
@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        (lambda: (new(64, 1023), new(64, 1023).T), "align1x1x8"),
        (lambda: (new(64, 1022), new(66, 1022).T), "align2x2x2"),
        (lambda: (new(64, 64), new(1001, 64).T), "pingpong_bias_any"),
        (lambda: (new(64 * 64 + 1)[1:].view(64, 64), new(64, 64)), "align1x8x8"),
    ],
    ids=["K=1023", "K=1022", "N=1001", "offset"],
)
def test_what_tma_cannot_take_gets_a_kernel_of_lower_alignment(family, inputs, kind):
    with inductor.patch(shape_padding=False):
        check_ours(torch.mm, *inputs())
    assert [kind in name for name in chosen()] == [True]


@COLLECTIVE
@pytest.mark.parametrize("split", [False, True], ids=["stream_k", "split_k"])
def test_stream_k_under_graph_replay(family, split, monkeypatch):
    def rigged(finalists):
        return next(f for f in finalists if ("split" in f.name) == split), "rigged"

    monkeypatch.setattr("torch_cutlass_tune.search.runoff.verdict", rigged)
    compiled = torch.compile(lambda x, w: F.linear(x, w), mode="max-autotune")
    every_split = {
        "cutlass.cutlass_op_allowlist_regex": "128x128x64_1x1_stream_k",
        "cutlass_max_profiling_configs": 4,
    }
    with inductor.patch(every_split):
        for _ in range(4):  # warms up, records, then replays
            x, w = new(128, 2048), new(2048, 2048)  # an even share needs all rows in one tile
            assert_matches(first := compiled(x, w).clone(), x.double() @ w.double().T)
    assert all(torch.equal(compiled(x, w), first) for _ in range(1000))
    assert our_kernels_profiled(lambda: compiled(x, w)) == chosen() != set()
    assert [d.candidate.split > 1 for d in tune.decisions()] == [split]
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.nvcc
def test_both_families_meet_in_one_contest():
    both = {
        "cutlass_tune_families": ["cute", "collective"],
        "cutlass.cutlass_op_allowlist_regex": "_128x128x64_1x1_pingpong",
    }
    with inductor.patch(both):
        check_ours(F.linear, new(512, 256), new(512, 256))
    assert {m.family for m in tune.decisions()[0].measured} == {"cute", "collective"}


@pytest.mark.nvcc
def test_libraries_that_were_built_ahead_run_without_nvcc():
    shape, flags = "16x4096x4096", "--families collective --cap 1"
    assert CliRunner().invoke(app, f"build --shape {shape} {flags}").exit_code == 0
    output = run_python(
        """
        import torch, torch_cutlass_tune as tune
        from tests.helpers import assert_matches, our_kernels_in
        tune.enable()
        x, w = (torch.randn(m, 4096, dtype=torch.bfloat16, device="cuda") for m in (16, 4096))
        compiled = torch.compile(lambda x, w: x @ w.T, mode="max-autotune-no-cudagraphs")
        assert_matches(compiled(x, w), x.double() @ w.double().T)
        print(*our_kernels_in(lambda: compiled(x, w)), tune.stats().builds)
        """,
        CUDACXX="no-such-nvcc",
        TORCHINDUCTOR_CUTLASS_TUNE_FAMILIES="collective",
        TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CUTLASS",
        TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS="1",
    )
    assert re.fullmatch(r"cutlass_tune_collective_\w+ 0", output.splitlines()[-1])


def test_a_second_process_builds_nothing_and_times_nothing(tmp_path):
    script = """
        import json, torch, torch_cutlass_tune as tune
        from tests.helpers import tune_and_check_an_mm
        decision = tune_and_check_an_mm()
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        print(json.dumps([decision.source, tune.stats().builds, tune.stats().timings, hits]))
    """

    def run(ours, inductors):
        output = run_python(
            script,
            TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR=str(tmp_path / ours),
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path / inductors),
            TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CUTLASS",
            TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS="1",
        )
        return json.loads(output.splitlines()[-1])

    assert run("ours", "graphs") == ["tuned", 1, 1, 0]
    expected = {
        ("ours", "graphs"): ["stored", 0, 0, 1],
        ("ours", "no_graphs"): ["stored", 0, 0, 0],
        ("no_binaries", "graphs"): ["stored", 1, 0, 1],
    }
    with ThreadPoolExecutor() as threads:
        later = {caches: threads.submit(run, *caches) for caches in expected}
    assert {caches: process.result() for caches, process in later.items()} == expected


def test_lora_with_eager_dropout_under_checkpointing_is_tuned_throughout():
    def layer(x, w, down, up):
        return F.linear(x, w) + F.linear(F.linear(F.dropout(x, 0.1), down), up)

    def model(x, *weights):
        for _ in range(2):
            x = checkpoint(layer, F.dropout(x.tanh(), 0.1), *weights, use_reentrant=False)
            x = checkpoint(
                lambda x, w: F.linear(F.dropout(x, 0.1), w).tanh(),
                x,
                weights[0],
                use_reentrant=False,
            )
        return x

    x, down, up = (new(*shape).requires_grad_() for shape in ((512, 256), (16, 256), (256, 16)))
    with inductor.patch(fallback_random=True, cutlass_tune_fuse_epilogues=False):
        compiled, w = torch.compile(model, mode=NO_GRAPHS), new(256, 256) / 16
        compiled(x, w, down, up).sum().backward()
    assert {d.problem.op for d in tune.decisions() if d.winner != "cutlass"} <= {"mm_plus_mm"}
    assert our_kernels_profiled(lambda: compiled(x, w, down, up).sum().backward()) == chosen()


def test_the_advice_for_a_product_with_a_vector_helps():
    a, b = new(4, 512, 64), new(4, 64, 1)
    torch.compile(torch.bmm, options={"max_autotune_gemm": True})(a, b)
    (decision,) = tune.decisions(reset=True)
    assert "coordinate_descent_tuning=True" in decision.reason
    assert "collective" not in decision.reason
    options = {"max_autotune_gemm": True, "coordinate_descent_tuning": True}
    _, (code,) = run_and_get_code(torch.compile(lambda a, b: a.bmm(b), options=options), a, b)
    assert "extern_kernels.bmm" not in code
