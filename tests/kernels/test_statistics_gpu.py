"""Kernels that reduce whole rows, against float64."""

import functools
import math

import pytest
import torch

from tests.helpers import memory_caching, our_kernels_in
from torch_cutlass_tune.kernels.cute.persistent import fused_space, stream_k
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.profiler.guards import GuardedOutputs

from .harness import build_all, gemm_for
from .statistics import FORMS, NORM, SOFTMAX, assert_near

pytestmark = pytest.mark.gpu

# M, N, K, the batch, and the split of K.
SIZES = [(1, 8, 16, 1, 1), (45, 328, 1040, 3, 5), (2109, 1096, 336, 1, 2), (9, 70008, 16, 1, 1)]


def kernels_of(form):
    """Of each schedule with and without a cluster, and a short and a tall swapped one of each."""
    problem, kinds = form.problem(4096, 4096, 1024), {}
    for kernel in () if problem.is_quantised else fused_space.kernels(problem):
        kinds[kernel.plain.schedule, kernel.plain.cluster_size] = kernel
        if stream_k.suits(kernel.plain):
            kinds["stream-K"] = kernel.as_stream_k()
    swapped = {(x.tile_n, x.tile_m > 32): x for x in space.kernels(problem)}
    return [*kinds.values(), *swapped.values()]


def call_of(kernel, problem, inputs, outputs, split=2):
    schedule = getattr(kernel, "plain", kernel).schedule
    gemm = gemm_for(kernel, problem, split={"swapped": split, "streamk": 3}.get(schedule, 1))
    return functools.partial(gemm, *inputs, *outputs[:-1], out=outputs[-1])


def outputs_of(problem):
    return GuardedOutputs(problem, torch.device("cuda", 0), 1).tensors[0]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_on_ragged_sizes(name, cache_dir):
    build_all(kernels := kernels_of(FORMS[name]), cache_dir)
    for *sizes, split in SIZES:
        problem = FORMS[name].problem(*sizes)
        inputs, exact = FORMS[name].tensors(problem, "cuda")
        guarded = GuardedOutputs(problem, torch.device("cuda", 0), 1)
        (outputs,) = guarded.tensors
        for kernel in kernels:
            guarded.poison()
            (call := call_of(kernel, problem, inputs, outputs, split))()
            assert_near(outputs, exact)
            assert guarded.trespass() is None
            assert our_kernels_in(call) == {kernel.name}


def test_infinite_and_very_large_logits(cache_dir):
    build_all(kernels := kernels_of(SOFTMAX), cache_dir)
    problem = SOFTMAX.problem(6, 520, 64)
    (a, b), _ = SOFTMAX.tensors(problem, "cuda")
    b[0, 0], b[0, 0, 300:], b[0, 1] = 1, -1, 1
    a[0, 0, 0], a[0, 1, 1], a[0, 2, 1], a[0, 3, 0], a[0, 4, 1] = (
        *(math.inf, -math.inf, math.nan, 2.0**14, -(2.0**14)),
    )
    logits, outputs = a.double() @ b.double(), outputs_of(problem)
    shift = logits.amax(-1).nan_to_num(0, 0, 0)
    for kernel in kernels:
        (call := call_of(kernel, problem, (a, b), outputs))()
        assert_near(outputs, [logits.amax(-1), logits.logsumexp(-1) - shift, logits])
        assert our_kernels_in(call) == {kernel.name}


def test_equal_rows_get_equal_bits_in_every_replay(cache_dir):
    build_all(kernels := kernels_of(NORM), cache_dir)
    problem = NORM.problem(300, 4104, 520)
    a, b, residual, gain = NORM.tensors(problem, "cuda")[0]
    for x in (a, residual):
        x.copy_(torch.randn_like(x[:, :1]))
    outputs = outputs_of(problem)
    for kernel in kernels:
        (call := call_of(kernel, problem, (a, b, residual, gain), outputs))()
        first, differs = outputs[0][0].clone(), torch.zeros((), dtype=torch.bool, device="cuda")
        with memory_caching(True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(3):  # which share one workspace
                call()
            differs |= (outputs[0] != first).any()
            outputs[0].fill_(math.nan)
        for _ in range(30):
            graph.replay()
        assert not differs
        assert our_kernels_in(call) == {kernel.name}
