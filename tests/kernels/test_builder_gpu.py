"""The collective family's Hopper kernels against float64."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.helpers import H100, assert_matches, memory_caching, our_kernels_in, problem_of
from tests.kernels import harness
from tests.kernels.harness import BIASES, DTYPES, bias_of, build_all, check, gemm_for, inputs_for
from torch_cutlass_tune.core.decision import RASTERS, SWIZZLES
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.kernels.collective import builder_space
from torch_cutlass_tune.kernels.collective.builder import HOPPER, BuilderKernel

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

PINGPONG = BuilderKernel("bf16", "tn", 128, 192, 64, 2, 1, "pingpong", False, "none", HOPPER)
COOPERATIVE = replace(PINGPONG, tile_n=256, schedule="cooperative")
STREAM_K = replace(PINGPONG, tile_n=128, cluster_m=1, schedule="stream_k")
SWAPPED = replace(PINGPONG, tile_m=64, tile_n=32, tile_k=128, cluster_m=1, swapped=True)
SWAPPED_STREAM_K = replace(SWAPPED, tile_m=128, schedule="stream_k")
ANY = replace(STREAM_K, schedule="pingpong", bias="any")


def each(*kernels):
    prefix = "cutlass_tune_collective_"
    return pytest.mark.parametrize("kernel", kernels, ids=lambda k: k.name.removeprefix(prefix))


SPACE = list(builder_space.kernels(Problem.linear(4096, 4096, 4096), H100))
KINDS = [PINGPONG, COOPERATIVE, STREAM_K, SWAPPED]
VARIANTS = [
    *KINDS,
    replace(PINGPONG, layout="tt", element="f16"),
    replace(COOPERATIVE, layout="nn"),
    replace(STREAM_K, layout="nt"),
    replace(SWAPPED, layout="tt"),
    replace(SWAPPED, layout="nn", element="f16"),
]
BIASED = [
    ANY,
    *(replace(PINGPONG, bias=bias) for bias in ("row", "column")),
    replace(PINGPONG, cluster_m=1, tile_n=128, bias="matrix"),
    *(replace(k, bias=bias) for k in (COOPERATIVE, STREAM_K) for bias in ("row", "matrix")),
    *(replace(SWAPPED, bias=bias) for bias in ("row", "column", "matrix")),
]
KERNELS = SPACE + VARIANTS + BIASED

BIAS_KINDS = {
    **dict.fromkeys(BIASES, "any"),
    **dict.fromkeys(["(N,)", "(1,N)", "(B,1,N)", "misaligned"], "row"),
    **dict.fromkeys(["(M,N)", "(B,M,N)", "view"], "matrix"),
    "(M,1)": "column",
}


@pytest.fixture(scope="module", autouse=True)
def _built_in_parallel(shared_cache):
    build_all(KERNELS, shared_cache)


def sizes(kernel, along_m, along_n):
    """M and N of a grid of that many tiles, in the kernel's own frame."""
    sides = along_m * kernel.tile_m, along_n * kernel.tile_n
    return sides[::-1] if kernel.swapped else sides


@each(*SPACE)
def test_every_tile_on_a_ragged_shape_of_several_waves(kernel):
    m, n = sizes(kernel, 19, 23)
    check(kernel, *inputs_for(kernel, m - 13, n - 8, 10 * kernel.tile_k + 21))


@each(*VARIANTS)
@pytest.mark.parametrize("shape", [(333, 520, 2047), (129, 264, 65), (7, 8, 3), (2, 1000, 64)])
def test_every_layout_and_dtype(kernel, shape):
    check(kernel, *inputs_for(kernel, *shape))
    check(kernel, *inputs_for(kernel, *shape, batch=(3,)))


@each(*KINDS)
@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 4096, 512), (300, 16, 1)])
def test_sizes_of_one(kernel, shape):
    check(kernel, *inputs_for(kernel, *shape))


@pytest.mark.parametrize("n", [1, 7, 258, 1001])
def test_an_output_that_tma_cannot_store(n):
    check(ANY, *inputs_for(ANY, 300, n, 200, batch=(2,)))
    check(ANY, *inputs_for(ANY, 300, n, 200), bias_of("(N,)", 300, n))


@each(*KINDS)
@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 3), (33, 5), (16, 24)])
def test_every_tile_order_writes_every_tile(kernel, grid):
    a, b = inputs_for(kernel, *sizes(kernel, *grid), 1280 if kernel.stream_k else 64)
    for swizzle, raster in itertools.product(SWIZZLES, RASTERS):
        check(kernel, a, b, swizzle=swizzle, raster=raster)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [(kernel, name) for kernel in BIASED for name in BIASES if BIAS_KINDS[name] == kernel.bias],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -3.0)])
def test_every_broadcast_of_the_bias(kernel, name, alpha, beta):
    m, n = 1301, 2600  # several waves, and stream-K shares tiles
    bias = bias_of(name, m, n)
    a, b = inputs_for(kernel, m, n, 1100, batch=(3,) if bias.dim() == 3 else ())
    assert builder_space.bias_kind(problem_of(a, b, bias)) == kernel.bias
    check(kernel, a, b, bias, alpha, beta)


@each(PINGPONG, ANY)
def test_beta_zero_ignores_a_bias_of_nan(kernel):
    a, b = inputs_for(kernel, 300, 520, 200)
    check(kernel, a, b, torch.full((520,), math.nan, dtype=a.dtype, device="cuda"), 0.5, 0.0)


@each(*(k for k in dict.fromkeys(KERNELS) if k.stream_k))
@pytest.mark.parametrize("shape", [(13, 520, 16400), (250, 1000, 8200), (40, 4096, 4096)])
def test_every_split_that_is_offered(kernel, shape):
    m, n, _ = shape = (min(shape[0], 2 * kernel.tile_n), *shape[1:])
    a, b = inputs_for(kernel, *shape)
    name = {"row": "(N,)", "matrix": "(M,N)"}.get(kernel.bias)
    bias = name and bias_of(name, m, n, DTYPES[kernel.element])
    offered = list(builder_space.estimates(kernel, problem_of(a, b, bias), H100, SWIZZLES))
    splits = {split for _, _, split, _ in offered}
    assert 2 in splits
    assert (1 in splits) == (m <= sizes(kernel, 1, 1)[0])
    for swizzle, raster, split, _ in offered:
        check(kernel, a, b, bias, swizzle=swizzle, raster=raster, split=split)


@each(STREAM_K, SWAPPED_STREAM_K)
@pytest.mark.parametrize(("batch", "m"), [((), 32), ((), 64), ((), 384), ((3,), 16)])
def test_equal_rows_give_equal_bits_with_every_split_that_is_offered(kernel, batch, m):
    m = min(m, 2 * sizes(kernel, 1, 1)[0]) if kernel.swapped else m
    row, weight = inputs_for(kernel, 1, 1024, 8192)
    a, b = row.repeat(*batch, m, 1), weight.expand(*batch, -1, -1)
    problem, out = problem_of(a, b), a.new_empty(*batch, m, 1024)
    offered = list(builder_space.estimates(kernel, problem, H100, SWIZZLES))
    assert offered
    for swizzle, raster, split, _ in offered:
        gemm = gemm_for(kernel, problem, swizzle, raster, split)
        for _ in range(200):
            gemm(a.copy_(row.normal_()), b, out=out)
            assert (out == out.flatten(0, -2)[0]).all(), (raster, split)


@each(STREAM_K, SWAPPED_STREAM_K)
@pytest.mark.parametrize("split", [1, 4])
def test_two_stream_k_graphs_replayed_on_two_streams_always_give_the_same_bits(kernel, split):
    a, b = inputs_for(kernel, 60, 2048, 8192)
    gemm = gemm_for(kernel, problem_of(a, b), split=split)
    first = torch.empty(60, 2048, dtype=a.dtype, device="cuda")
    gemm(a, b, out=first)
    assert_matches(first, a.double() @ b.double())
    assert our_kernels_in(lambda: gemm(a, b, out=first)) == {kernel.name}

    runs = []
    for _ in range(2):
        graph, stream, out = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.empty_like(first)
        differences = torch.zeros((), dtype=torch.int64, device="cuda")
        with memory_caching(True), torch.cuda.graph(graph, stream=stream):
            gemm(a, b, out=out.fill_(math.nan))
            differences += (out != first).sum()
        runs.append((graph, stream, differences, out))
    for _ in range(1000):
        for graph, stream, *_ in runs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [int(differences) for _, _, differences, _ in runs] == [0, 0]


@each(*KINDS)
def test_batch_strides_of_zero_and_interleaved_batches(kernel):
    harness.check_odd_batches(kernel)


@each(*KINDS)
def test_a_chain_in_which_the_previous_kernel_writes_each_operand(kernel):
    harness.check_a_chain(kernel)


@each(ANY, replace(COOPERATIVE, bias="matrix"))
@pytest.mark.parametrize("batch", [(), (4,)], ids=["matrix", "batch"])
@pytest.mark.whole_card
def test_offsets_beyond_32_bits(kernel, batch):
    harness.check_offsets_beyond_32_bits(kernel, batch)


@each(PINGPONG, STREAM_K)
def test_the_carve_out(kernel):
    harness.check_the_carve_out(kernel)


@each(PINGPONG, STREAM_K)
def test_the_current_stream(kernel):
    harness.check_the_current_stream(kernel)


@each(PINGPONG, STREAM_K)
def test_a_thread_that_has_never_used_cuda(kernel):
    harness.check_on_new_threads(kernel)


def test_an_operand_that_arrives_misaligned_runs_on_aten(caplog):
    harness.check_a_misaligned_arrival(PINGPONG, caplog)
