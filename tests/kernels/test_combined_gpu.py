"""Joined and summed kernels, against float64. All sums are exact, so results must be equal."""

import pytest
import torch

from tests.helpers import blocks_of, carve_out, our_kernels_in
from torch_cutlass_tune.kernels.cute.persistent import fused_space
from torch_cutlass_tune.kernels.cute.swapped import space
from torch_cutlass_tune.profiler.guards import GuardedOutputs

from .combined import FORMS
from .harness import build_all, gemm_for

pytestmark = pytest.mark.gpu

# M, the parts' widths, K, and the split of a swapped kernel.
SIZES = [(1, (16, 16, 16), 16, 1), (37, (528, 80, 272), 1040, 3), (2101, (2064, 16, 528), 336, 2)]


def kernels_of(form):
    """The largest of each schedule and cluster, and a few swapped ones."""
    problem, kinds = form.problem(4096, (1024,) * 3, 1024), {}
    for kernel in () if problem.is_quantised else fused_space.kernels(problem):
        kinds[kernel.plain.schedule, kernel.plain.cluster_m, kernel.plain.cluster_n] = kernel
    return [*kinds.values(), *list(space.kernels(problem))[::6]]


def launches(form, kernels, m, widths, k, split):
    """Checks each kernel, and yields a call of it."""
    problem = form.problem(m, widths, k)
    inputs, exact = form.tensors(problem, "cuda")
    guarded = GuardedOutputs(problem, torch.device("cuda", 0), 1)
    (outputs,) = guarded.tensors
    for kernel in kernels:
        gemm = gemm_for(kernel, problem, split=split if "swapped" in kernel.name else 1)

        def call(gemm=gemm):
            gemm(*inputs, *outputs[:-1], out=outputs[-1])

        guarded.poison()
        call()
        assert all(map(torch.equal, outputs, exact))
        assert guarded.trespass() is None
        assert our_kernels_in(call) == {kernel.name}
        yield call


@pytest.mark.parametrize("name", FORMS)
def test_each_form_on_ragged_sizes(name, cache_dir):
    build_all(kernels := kernels_of(FORMS[name]), cache_dir)
    for size in SIZES:
        assert len([*launches(FORMS[name], kernels, *size)]) == len(kernels)


def test_the_parts_share_the_sms_that_are_not_reserved():
    form, sms = FORMS["joined"], torch.cuda.get_device_properties(0).multi_processor_count
    with carve_out(sms - 10):
        for call in launches(form, kernels_of(form), *SIZES[-1]):
            assert 0 < blocks_of(call) <= 10
