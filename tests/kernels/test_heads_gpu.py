"""Kernels that rotate, normalise and repeat heads, against float64."""

import pytest
import torch

from tests.helpers import our_kernels_in
from torch_cutlass_tune.kernels.cute.persistent import fused_space, stream_k
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.profiler.guards import GuardedOutputs

from .harness import build_all, gemm_for
from .heads import FORMS, LENGTH, assert_near, problem_of, tensors_of

pytestmark = pytest.mark.gpu

# M, the parts' numbers of heads, K, and the split of K.
SIZES = [(1, (1, 1, 1), 16, 1), (45, (5, 1, 3), 1040, 3), (57 * LENGTH, (17, 3, 2), 336, 2)]


def kernels_of(forms):
    """A narrow and a wide one of each schedule, and a short and a tall swapped one of each."""
    problem, kinds = problem_of(forms, 4096, (16,) * 3, 1024), {}
    for kernel in () if problem.is_quantised else fused_space.kernels(problem):
        kinds[kernel.plain.schedule, min(kernel.plain.tile_n // 128, 1)] = kernel
        if stream_k.suits(kernel.plain) and not problem.joined:
            kinds["stream-K"] = kernel.as_stream_k()
    swapped = {(x.tile_n, x.tile_m > 32): x for x in space.kernels(problem)}
    return [*kinds.values(), *swapped.values()]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_on_ragged_sizes(name, cache_dir):
    build_all(kernels := kernels_of(FORMS[name]), cache_dir)
    for m, heads, k, split in SIZES:
        problem = problem_of(FORMS[name], m, heads, k)
        inputs, exact = tensors_of(FORMS[name], problem, "cuda")
        guarded = GuardedOutputs(problem, torch.device("cuda", 0), 1)
        (outputs,) = guarded.tensors
        for kernel in kernels:
            schedule = getattr(kernel, "plain", kernel).schedule
            gemm = gemm_for(
                kernel, problem, split={"swapped": split, "streamk": 3}.get(schedule, 1)
            )

            def call(gemm=gemm, inputs=inputs, outputs=outputs):
                gemm(*inputs, *outputs[:-1], out=outputs[-1])

            guarded.poison()
            call()
            assert_near(outputs, exact)
            assert guarded.trespass() is None
            assert our_kernels_in(call) == {kernel.name}
