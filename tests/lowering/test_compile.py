"""Through torch.compile, with the CPU stand-in."""

import gc
import logging
import threading
import weakref
from concurrent.futures import Future

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor import select_algorithm
from torch._inductor.choices import InductorChoices
from torch._inductor.virtualized import V

import torch_cutlass_tune as tune
from tests.helpers import STOCK_FAILS_ON_A_SCALAR_BIAS, assert_matches
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.build.source import BuildError
from torch_cutlass_tune.core.problem import Gpu
from torch_cutlass_tune.kernels.family import LaunchError
from torch_cutlass_tune.profiler import workload
from torch_cutlass_tune.system import devices

from .stand_in import Timer

MODE = "max-autotune-no-cudagraphs"


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype)


def run(stand_in, function, *inputs, **how):
    """Compiles, checks the result, and returns the candidates that one call launches."""
    compiled = torch.compile(function, **(how or {"mode": MODE}))
    assert_matches(compiled(*inputs), function(*(x.double() for x in inputs)), roundings=2)
    return stand_in.launches_of(lambda: compiled(*inputs))


def run_mm(stand_in, **how):
    return run(stand_in, lambda a, b: a @ b, new(40, 64), new(64, 72), **how)


def test_the_winner_is_lowered_and_reported(stand_in, caplog):
    with caplog.at_level(logging.INFO, "torch_cutlass_tune"):
        launched = run_mm(stand_in)
    (decision,) = tune.decisions()
    assert launched == [decision.candidate]
    assert (decision.winner, decision.source) == ("cutlass", "tuned")
    assert str(decision.problem) == "mm 40x72x64 bfloat16"
    assert [m.time_us for m in decision.measured] == [5.0] * 3
    assert tune.stats().timings == 3
    (line,) = [r.getMessage() for r in caplog.records if r.name == "torch_cutlass_tune"]
    assert "2.00x ATen" in line


def test_aten_stays_when_it_is_faster(stand_in):
    stand_in.ours_us = 11.0
    assert run_mm(stand_in) == []
    assert [(d.winner, d.candidate) for d in tune.decisions()] == [("aten", None)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 20, 64), (72, 64), (72,)]),
        (lambda c, a, b: torch.addmm(c, a, b, alpha=0.5, beta=-2), [(40, 1), (40, 64), (64, 72)]),
        (lambda c, a, b: torch.addmm(c, a.T, b), [(40, 72), (64, 40), (64, 72)]),
        pytest.param(
            lambda c, a, b: torch.addmm(c, a, b),
            [(), (40, 64), (64, 72)],
            marks=STOCK_FAILS_ON_A_SCALAR_BIAS,
        ),
        (lambda a, b: torch.bmm(a, b.expand(3, 64, 72)), [(3, 40, 64), (1, 64, 72)]),
        (lambda c, a, b: torch.baddbmm(c, a, b.mT), [(3, 1, 72), (3, 40, 64), (3, 72, 64)]),
        (lambda x: x[:, 64:128] @ x[:, 128:].T, [(40, 192)]),
        (lambda x: x @ x, [(64, 64)]),
        (lambda c, a, b: torch.addmm(c, a, b, beta=True), [(72,), (40, 64), (64, 72)]),
    ],
    ids=["linear", "scaled", "full-bias", "scalar-bias", "bmm", "baddbmm", "slices", "a@a", "flag"],
)
def test_ops_and_layouts(stand_in, function, shapes):
    assert len(run(stand_in, function, *map(new, shapes))) == 1
    (decision,) = tune.decisions()
    assert decision.failures == ()
    assert "aten" in {finalist.backend for finalist in decision.finalists}


def test_equal_gemms_of_a_graph_are_tuned_once(stand_in):
    weights = [new(64, 64) / 8 for _ in range(3)]
    compiled = torch.compile(lambda x: x @ weights[0] @ weights[1] @ weights[2], mode=MODE)
    compiled(new(40, 64))
    assert len(stand_in.launches_of(lambda: compiled(new(40, 64)))) == 3
    assert (len(tune.decisions()), tune.stats().timings) == (1, 3)


def test_backward(stand_in):
    a, b = new(40, 64).requires_grad_(), new(64, 72).requires_grad_()
    upstream = new(40, 72)
    torch.compile(torch.mm, mode=MODE)(a, b).backward(upstream)
    assert [d.winner for d in tune.decisions()] == ["cutlass"] * 3
    assert_matches(a.grad, upstream.double() @ b.detach().double().T)
    assert_matches(b.grad, a.detach().double().T @ upstream.double())


def test_inside_a_subgraph(stand_in):
    def function(flag, a, b):
        return torch.cond(flag, lambda: a @ b, lambda: b @ a)

    a, b = new(64, 64), new(64, 64)
    compiled = torch.compile(function, mode=MODE)
    for flag, (x, y) in ((True, (a, b)), (False, (b, a))):
        assert_matches(compiled(torch.tensor(flag), a, b), x.double() @ y.double())
        assert len(stand_in.launches_of(lambda f=flag: compiled(torch.tensor(f), a, b))) == 1


def test_cutlass_alone_wins_however_slow_and_wakes_no_other_backend(stand_in, monkeypatch):
    from torch._inductor import utils

    stand_in.ours_us = 100.0
    with inductor.patch(max_autotune_gemm_backends="CUTLASS"):
        assert len(run_mm(stand_in)) == 1
        assert not utils._use_autotune_backend("CUTLASS")
        with inductor.patch(cutlass_tune_enabled=False):
            assert utils._use_autotune_backend("CUTLASS")
            assert not utils._use_autotune_backend("ATEN")
    assert {f.backend for f in tune.decisions()[0].finalists} == {"cutlass"}


@pytest.mark.parametrize("fault", ["build", "launch"])
def test_a_failure_does_not_keep_the_operands_alive(stand_in, monkeypatch, fault):
    failed = Future()
    failed.set_exception(BuildError("killed"))
    build, prepare, make_sets, outputs = pool.build, Timer.prepare, workload.make_sets, []

    def fail_in_a_cycle(*arguments, **how):
        if not outputs:  # still in the worker
            return prepare(*arguments, **how)
        monkeypatch.setattr(Timer, "prepare", prepare)
        kept = LaunchError("out of resource")
        raise kept

    def watched_sets(*args):
        sets = make_sets(*args)
        outputs.extend(weakref.ref(operands.out) for operands in sets)
        return sets

    monkeypatch.setattr(workload, "make_sets", watched_sets)
    if fault == "build":
        order = {}
        monkeypatch.setattr(
            pool, "build", lambda s, *_: build() if order.setdefault(s, len(order)) else failed
        )
    else:
        monkeypatch.setattr(Timer, "prepare", fail_in_a_cycle)
    gc.disable()
    try:
        with inductor.patch(max_autotune_gemm_backends="CUTLASS"):
            assert len(run_mm(stand_in)) == 1
        assert {output() is None for output in outputs} == {True}
    finally:
        gc.enable()
    assert [failure.kind for failure in tune.decisions()[0].failures] == [fault]


def assert_skipped(reason):
    (decision,) = tune.decisions()
    assert (decision.winner, decision.source, decision.measured) == (None, "skipped", ())
    assert reason in decision.reason
    assert tune.stats().timings == 0


@pytest.mark.parametrize("backends", ["ATEN", "CUTLASS"])
@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (lambda: (new(40, 64, dtype=torch.float32), new(64, 72, dtype=torch.float32)), "float32"),
        (lambda: (new(40, 63), new(63, 72)), "stride 63 is not a multiple of 8"),
        (lambda: (new(40, 64), new(71, 64).T), "N=71"),
    ],
)
def test_operands_that_are_not_covered(stand_in, backends, inputs, reason):
    a, b = inputs()
    with inductor.patch(max_autotune_gemm_backends=backends):
        torch.testing.assert_close(torch.compile(torch.mm, mode=MODE)(a, b), a @ b)
    assert_skipped(reason)


def test_an_empty_addmm_whose_bias_is_not_laid_out(stand_in):
    def function(c, a, b):
        return torch.addmm((c * 2).T.reshape(72), a, b)

    assert run(stand_in, function, new(8, 9), new(0, 64), new(64, 72)) == []
    assert {decision.reason for decision in tune.decisions()} <= {"the GEMM is empty"}


def test_a_misaligned_slice(stand_in):
    assert run(stand_in, lambda a, b: a[:, 1:65] @ b, new(40, 72), new(64, 72)) == []
    assert_skipped("16-byte boundary")


def test_a_dtype_that_is_not_covered_finds_aten_in_reserve(stand_in):
    a, b = torch.randn(2, 32, 32, dtype=torch.float64)
    with inductor.patch(max_autotune_gemm_backends="CUTLASS"):
        assert torch.equal(torch.compile(torch.mm, mode=MODE)(a, b), a @ b)
    assert_skipped("not in float64")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"cutlass_max_profiling_configs": 0}, "cutlass_max_profiling_configs is 0"),
        ({"cpp_wrapper": True, "cutlass_tune_families": ["collective"]}, "cannot hold collective"),
        ({"cutlass.cutlass_op_allowlist_regex": "no_such_kernel"}, "leave no kernel"),
    ],
)
def test_settings_that_keep_us_out(stand_in, changes, reason):
    assert run_mm(stand_in, options={"max_autotune": True, **changes}) == []
    assert_skipped(reason)


def test_another_gpu(stand_in, monkeypatch):
    monkeypatch.setattr(devices, "gpu_of", lambda _: Gpu("Tesla T4", "sm_75", 40, 4 * 2**20))
    assert run_mm(stand_in) == []
    assert_skipped("Tesla T4 is sm_75")


def test_no_compiler(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(pool, "find_toolchain", lambda: "NVRTC cannot be loaded")
    assert run_mm(stand_in) == []
    assert_skipped("NVRTC")
    assert "NVRTC cannot be loaded" in caplog.text


def test_cpu_without_the_stand_in(enabled):
    a, b = new(40, 64), new(64, 72)
    with inductor.patch(max_autotune_gemm_backends="CUTLASS"):
        torch.testing.assert_close(torch.compile(torch.mm, mode=MODE)(a, b), a @ b)
    assert_skipped("on cpu")


def test_we_stay_out_unless_enabled_and_autotuning(stand_in):
    assert run_mm(stand_in, mode="default") == []
    assert run_mm(stand_in, options={"max_autotune": True, "cutlass_tune_enabled": False}) == []
    tune.disable()
    assert run_mm(stand_in) == []
    assert tune.decisions() == []
    assert len(run_mm(stand_in, options={"max_autotune": True, "cutlass_tune_enabled": True})) == 1


def test_a_new_thread_sees_enable(stand_in):
    launched = []

    def compile_there():
        options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
        options["cutlass_tune_cache_dir"] = cache_dir
        launched.extend(run_mm(stand_in, options={**options, "fx_graph_cache": False}))

    cache_dir = tune.config.cutlass_tune_cache_dir
    thread = threading.Thread(target=compile_there)
    thread.start()
    thread.join()
    assert len(launched) == 1


def test_the_users_own_choices_and_filters_keep_working(stand_in):
    seen = []

    class Theirs(InductorChoices):
        def get_template_configs(self, *args, **kwargs):
            seen.append("choices")
            return super().get_template_configs(*args, **kwargs)

    def their_filter(choices):
        seen.extend(choice.name for choice in choices)
        return choices

    select_algorithm.clear_preprocessing_fns()
    select_algorithm.add_preprocessing_fn(their_filter)
    try:
        with V.set_choices_handler(Theirs()):
            assert len(run_mm(stand_in)) == 1
    finally:
        select_algorithm.clear_preprocessing_fns()
    assert seen == ["choices", "mm", "cutlass_tune"]


def test_the_result_of_an_op_on_an_unaligned_tensor_is_taken_for_aligned(stand_in):
    def function(x, w):
        return torch.cummax(x[1:].view(40, 64), 0).values @ w

    assert len(run(stand_in, function, new(40 * 64 + 1), new(64, 72))) == 1
