"""The switches by which torch and NVIDIA let a user ask for exact or repeatable results."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_in, run_python
from tests.offline.commands import invoke
from tests.ops import tf32

from .test_caches import compile_again
from .test_compile import MODE


def linear(x, w):
    return F.linear(x, w)


@contextlib.contextmanager
def no_split_k(name="allow_bf16_reduced_precision_reduction"):
    library = torch.backends.cuda.preferred_blas_library()
    setattr(torch.backends.cuda.matmul, name, (False, False))
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, True)
        torch.backends.cuda.preferred_blas_library(library)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def splits_of(stand_in, dtype=torch.bfloat16, **settings):
    """Of the kernel that runs, and of all that were timed. Here a split is always faster."""
    torch.compiler.reset()
    stand_in.time_of = lambda candidate: 5 / candidate.split
    x, w = torch.randn(16, 8192).to(dtype), torch.randn(64, 8192).to(dtype)
    with inductor.patch(cutlass_max_profiling_configs=12, **settings):
        compiled = torch.compile(linear, mode=MODE)
        compiled(x, w)
    launched = [candidate.split for candidate in stand_in.launches_of(lambda: compiled(x, w))]
    return launched, {m.split for m in tune.decisions()[-1].measured}


@pytest.mark.parametrize("short", ["bf16", "fp16"])
def test_k_is_not_split_where_torch_forbids_it_whatever_is_cached(stand_in, short):
    dtype, other = (torch.bfloat16, torch.float16)[:: 1 if short == "bf16" else -1]
    assert splits_of(stand_in, dtype)[0] != [1]
    with no_split_k(f"allow_{short}_reduced_precision_reduction"):
        assert splits_of(stand_in, dtype, cutlass_tune_level=0)[0] in ([], [1])
        assert splits_of(stand_in, dtype) == ([1], {1})
        assert splits_of(stand_in, other)[0] != [1]


def test_a_record_carries_the_ban_on_splits(stand_in, tmp_path):
    with no_split_k():
        splits_of(stand_in, cutlass_tune_record_file=tmp_path / "record.json")
    with inductor.patch(cutlass_max_profiling_configs=12):
        invoke("tune", tmp_path / "record.json")
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k
    with no_split_k():
        assert splits_of(stand_in, cutlass_tune_on_miss="error") == ([1], {1})


@pytest.mark.gpu
@pytest.mark.parametrize("backends", ["CUTLASS", "ATEN,TRITON"])
def test_without_a_split_a_row_has_the_same_bits_in_every_batch(enabled, backends):
    x, w = (torch.randn(rows, 8192, device="cuda").bfloat16() for rows in (2048, 1024))
    settings = {"max_autotune_gemm_backends": backends, "cutlass_max_profiling_configs": 3}
    with no_split_k(), inductor.patch(settings):
        compiled = torch.compile(linear, mode=MODE, dynamic=False)
        assert torch.equal(compiled(x[:16], w), compiled(x, w)[:16])
        few, _ = tune.decisions()
        assert {m.split for m in few.measured} == {1}
        assert not any("decompose_k" in finalist.name for finalist in few.finalists)
        if backends == "CUTLASS":
            assert our_kernels_in(lambda: compiled(x[:16], w)) == {few.candidate.kernel}


def test_tf32_is_not_used_against_nvidias_variable_whatever_is_cached(stand_in, monkeypatch):
    x, w = torch.randn(2, 64, 64)
    for override, launches in (("", 1), ("0", 0)):
        torch.compiler.reset()
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
        with tf32():
            compiled = torch.compile(linear, mode=MODE)
            compiled(x, w)
            assert len(stand_in.launches_of(lambda compiled=compiled: compiled(x, w))) == launches
    assert "NVIDIA_TF32_OVERRIDE" in tune.decisions()[-1].reason


@pytest.mark.gpu
def test_with_tf32_overridden_the_result_is_as_exact_as_the_librarys():
    script = """
        import torch, torch_cutlass_tune as tune
        tune.enable()
        torch.set_float32_matmul_precision("high")
        x, w = torch.randn(2, 2048, 2048, device="cuda")
        y = torch.compile(lambda x, w: (x @ w.T).relu(), mode="max-autotune-no-cudagraphs")(x, w)
        exact = (x.double() @ w.double().T).relu()
        print(float((y - exact).norm() / exact.norm()))
    """
    assert float(run_python(script, NVIDIA_TF32_OVERRIDE="0").split()[-1]) < 2e-6


MODES = {
    "algorithms": deterministic_algorithms,
    "inductor": lambda: inductor.patch(deterministic=True),
    "batch_invariant": lambda: inductor.patch(batch_invariant=True),
}
NEEDS_BATCH_INVARIANT = pytest.mark.skipif(
    not hasattr(inductor, "batch_invariant"), reason="this torch has no batch_invariant"
)


@pytest.mark.parametrize(
    "mode", ["algorithms", "inductor", pytest.param("batch_invariant", marks=NEEDS_BATCH_INVARIANT)]
)
def test_deterministic_mode_times_nothing_and_serves_what_is_stored(stand_in, mode, caplog):
    with MODES[mode]():
        assert compile_again(stand_in) == (False, 0, False)
    assert "nothing is timed in deterministic mode" in tune.decisions()[0].reason
    assert caplog.text.count("deterministic mode") == 1
    assert compile_again(stand_in) == (False, 3, True)
    with MODES[mode]():
        assert compile_again(stand_in) == (False, 0, True)
    assert tune.decisions()[-1].source == "stored"


@NEEDS_BATCH_INVARIANT
def test_batch_invariant_mode_serves_no_split(stand_in):
    assert splits_of(stand_in)[0] != [1]
    assert splits_of(stand_in, batch_invariant=True)[0] in ([], [1])


@pytest.mark.gpu
def test_deterministic_mode_serves_a_fusion_that_met_triton(enabled):
    def function(x, w):
        return F.gelu(linear(x, w)), linear(x[:16], w)

    x, w = (torch.randn(rows, 768, device="cuda").bfloat16() for rows in (8192, 3072))
    with inductor.patch(cutlass_max_profiling_configs=2, max_autotune_gemm_backends="ATEN,TRITON"):
        expected = torch.compile(function, mode=MODE)(x, w)
        tuned = {d.candidate.kernel for d in tune.decisions(reset=True) if d.candidate}
        torch.compiler.reset()
        with deterministic_algorithms():
            compiled = torch.compile(function, mode=MODE)
            assert all(map(torch.equal, compiled(x, w), expected))
            assert our_kernels_in(lambda: compiled(x, w)) == tuned != set()
    assert {decision.source for decision in tune.decisions()} == {"stored"}
