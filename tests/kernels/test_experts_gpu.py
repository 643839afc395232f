"""The kernels that run experts, against float64. All sums are exact, so results must be equal."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import carve_out, memory_caching, our_kernels_in
from torch_cutlass_tune.kernels.cute.persistent import fused_space
from torch_cutlass_tune.kernels.cute.swapped import space

from .harness import GUARD, build_all, gemm_for
from .routed import FORMS

pytestmark = pytest.mark.gpu

# The groups' sizes, how much is left over after them, N, and K or M.
ROUTINGS = [
    ((1,), 0, 16, 16),
    ((0, 300, 0, 0, 1, 65, 128, 0), 0, 272, 80),
    ((0, 0, 0), 40, 48, 144),
    ((70, 3, 200), 333, 528, 1040),
    (tuple(size * size % 97 for size in range(300)), 5, 288, 64),
]


def kernels_of(form):
    """A small tile, and the largest of each schedule, height and cluster, or fewer of those."""
    problem = form.problem(4, 4096, 1024, 1024)
    if form.routing == "picked":
        return list(space.kernels(problem))[::5]
    kinds = {}
    for kernel in fused_space.kernels(problem):
        loop = kernel.plain
        kinds[loop.schedule, loop.tile_m, loop.cluster_m, loop.cluster_n] = kernel
    largest = list(kinds.values())[:: 1 if form in (FORMS["rows"], FORMS["depth"]) else 4]
    return [*largest, next(fused_space.kernels(problem))]


def check(form, kernel, sizes, left_over, n, size, **order):
    problem = form.problem(len(sizes), sum(sizes) + left_over, n, size)
    inputs, exact = form.tensors(problem, sizes, "cuda")
    dtype = getattr(torch, form.out)
    guarded = torch.full((exact.numel() + 2 * GUARD,), math.nan, dtype=dtype, device="cuda")
    out, gemm = guarded[GUARD:-GUARD].view(exact.shape), gemm_for(kernel, problem, **order)
    gemm(*inputs, out=out)
    assert torch.equal(out, exact.to(dtype))
    assert guarded[:GUARD].isnan().all()
    assert guarded[-GUARD:].isnan().all()
    assert our_kernels_in(lambda: gemm(*inputs, out=out)) == {kernel.name}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_with_empty_uneven_and_left_over_groups(name, cache_dir):
    form = FORMS[name]
    build_all(kernels := kernels_of(form), cache_dir)
    for kernel in kernels:
        for turn, routing in enumerate(ROUTINGS):
            order = {"split": 1 + turn % 2} if form.routing == "picked" else {}
            check(form, kernel, *routing, raster=("along_m", "along_n")[turn % 2], **order)


@pytest.mark.parametrize("name", ["rows", "depth", "gathered halves", "scattered"])
@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 7, 63, 64, 65, 129, 400]), min_size=1, max_size=40),
    left_over=st.sampled_from([1, 200]),
    turn=st.integers(0, 100),
)
def test_any_sizes_of_groups(name, sizes, left_over, turn):
    kernels = kernels_of(FORMS[name])
    check(FORMS[name], kernels[turn % min(3, len(kernels))], sizes, left_over, 336, 208)


@pytest.mark.parametrize("name", ["rows by columns", "depth"])
def test_tensors_so_large_that_no_memory_lies_just_before_them(name):
    torch.cuda.empty_cache()
    check(FORMS[name], kernels_of(FORMS[name])[0], (5, 40000, 0, 30001), 3, 1024, 1024)


def test_as_many_experts_as_are_covered_on_few_sms():
    with carve_out(120):
        check(FORMS["rows"], kernels_of(FORMS["rows"])[0], (3, 0, 70, 1) * 128, 9, 64, 32)


@pytest.mark.parametrize("name", ["rows", "depth", "gathered halves", "picked"])
def test_a_graph_follows_the_routing_of_each_replay(name):
    form, kernel = FORMS[name], kernels_of(FORMS[name])[0]
    problem = form.problem(3, 200, 64, 128)
    inputs, exact = form.tensors(problem, (200, 0, 0), "cuda")
    out, gemm = torch.empty_like(exact, dtype=torch.bfloat16), gemm_for(kernel, problem)
    assert our_kernels_in(lambda: gemm(*inputs, out=out)) == {kernel.name}
    with memory_caching(True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemm(*inputs, out=out)
    for sizes in ((0, 0, 200), (66, 1, 100), (0, 0, 0)):
        others, exact = form.tensors(problem, sizes, "cuda")
        for own, other in zip(inputs, others, strict=True):
            own.copy_(other)
        graph.replay()
        assert torch.equal(out, exact.bfloat16())


@pytest.mark.parametrize("name", ["rows", "depth"])
def test_ends_that_make_no_sense_reach_nothing_outside_the_tensors(name):
    form, kernel = FORMS[name], kernels_of(FORMS[name])[0]
    problem = form.problem(5, 200, 64, 128)
    (a, b, ends), exact = form.tensors(problem, (200, 0, 0, 0, 0), "cuda")
    ends.copy_(torch.tensor([150, -(2**31), 2**31 - 1, 20, 999]))
    guarded = a.new_full((exact.numel() + 2 * GUARD,), math.nan)
    out, gemm = guarded[GUARD:-GUARD].view(exact.shape), gemm_for(kernel, problem)
    gemm(a, b, ends, out=out)
    assert guarded.isnan().tolist() == [True] * GUARD + [False] * out.numel() + [True] * GUARD
    assert our_kernels_in(lambda: gemm(a, b, ends, out=out)) == {kernel.name}
