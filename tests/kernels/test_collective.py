import ctypes
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from tests.kernels.harness import build_all
from torch_cutlass_tune.core.decision import SWIZZLES, Candidate
from torch_cutlass_tune.core.problem import REFERENCE_GPUS, Operand, Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.kernels.collective import builder, parse, tensor_op_space
from torch_cutlass_tune.kernels.family import LaunchError
from torch_cutlass_tune.search.generator import rank

B200 = REFERENCE_GPUS["sm_100a"]
COLLECTIVE = FAMILIES["collective"]
LINEAR = Problem.linear(4096, 4096, 4096)
BIASES = [None, *map(Operand, [(0, 0, 1), (0, 1, 0), (0, 4096, 1), (0, 0, 0)])]


def candidates(problem, gpu=H100, swizzles=(2,)):
    return rank(problem, gpu, Search(swizzles=swizzles, families=("collective",)))


def best(problem, gpu=H100):
    return parse(candidates(problem, gpu)[0].kernel)


@pytest.mark.parametrize("gpu", REFERENCE_GPUS.values(), ids=REFERENCE_GPUS)
def test_a_name_spells_out_its_kernel(gpu):
    for layer in (LINEAR, *LINEAR.gradients(), Problem.linear(512, 1001, 1023, "float16")):
        for bias in BIASES:
            names = list(FAMILIES["collective"].kernels(replace(layer, bias=bias), gpu))
            assert len(set(names)) == len(names) > 0
            for name in names:
                assert (parse(name).name, parse(name).source().arch) == (name, gpu.arch)


@pytest.mark.parametrize("tail", ["\n", "(); evil", "x"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_other_text_is_not_a_name(arch, tail):
    with pytest.raises(ValueError, match="not the name of a collective kernel"):
        parse(best(LINEAR, REFERENCE_GPUS[arch]).name + tail)


def test_the_ranking_follows_the_shape():
    assert best(LINEAR).tile_m * best(LINEAR).tile_n >= 128 * 128
    assert best(Problem.linear(16, 4096, 4096)).swapped
    assert best(Problem.linear(16384, 4096, 256)).pingpong
    assert best(Problem.linear(128, 256, 2**17)).stream_k


def test_only_kernels_that_wait_for_their_predecessor_get_a_dependent_launch():
    problems = (LINEAR, Problem.linear(512, 512, 1023))
    names = [
        name
        for gpu in REFERENCE_GPUS.values()
        for problem in problems
        for name in FAMILIES["collective"].kernels(problem, gpu)
    ]
    for kernel in map(parse, names):
        assert kernel.dependent_launch == ("CUTLASS_ENABLE_GDC_FOR_SM90" in kernel.source().text)
    dependent = {parse(name).schedule for name in names if parse(name).dependent_launch}
    assert dependent == {"pingpong", "cooperative"}


def test_kernels_that_are_reported_to_hang_are_not_offered():
    for candidate in candidates(replace(LINEAR, bias=Operand((0, 4096, 1)))):
        kernel = parse(candidate.kernel)
        assert kernel.cluster_size == 1 or kernel.schedule == "cooperative"


sizes = st.integers(1, 1200).map(lambda size: 8 * size)


@given(sizes, sizes, sizes)
def test_all_blocks_of_a_split_fit_on_the_gpu_at_once(m, n, k):
    problem = Problem.linear(m // 8, n, k)
    for candidate in candidates(problem, swizzles=SWIZZLES):
        kernel = parse(candidate.kernel)
        computed = kernel.as_computed(problem)
        swizzle = kernel.swizzle(candidate.swizzle, computed, H100.sms)
        assert swizzle <= candidate.swizzle
        if candidate.split > 1:
            assert kernel.stream_k
            assert all(side % swizzle == 0 for side in kernel.grid(computed))  # so, no padding
            assert kernel.items(computed) * candidate.split <= H100.sms


def batched(problem, batch):
    m, n, k = problem.m, problem.n, problem.k
    a, b = Operand((m * k, k, 1)), Operand((n * k, 1, k))
    return replace(problem, op="bmm", batch=batch, a=a, b=b)


@pytest.mark.parametrize(
    ("m", "batch", "tiles"),
    [
        (32, 1, {"128x128", "128x256", "128x32"}),
        (33, 1, {"128x128", "128x256"}),
        (64, 1, {"128x128", "128x256"}),
        (128, 1, {"128x128", "128x256"}),
        (129, 1, set()),
        (16, 2, set()),
    ],
)
def test_k_is_shared_evenly_only_where_all_rows_lie_in_one_tile(m, batch, tiles):
    def even_shares(problem):
        return {c for c in candidates(problem) if "stream_k" in c.kernel and c.split == 1}

    problem = batched(Problem.linear(m, 1024, 8192), batch)
    offered = even_shares(problem)
    assert {f"{parse(c.kernel).tile_m}x{parse(c.kernel).tile_n}" for c in offered} == tiles
    assert any(candidate.split > 1 for candidate in candidates(problem))
    tuned_for_fewer_rows = even_shares(Problem.linear(8, 1024, 8192))
    assert {c for c in tuned_for_fewer_rows if COLLECTIVE.can_run(c, problem, H100)} == offered


def test_only_stream_k_kernels_split_k():
    offered = [c for k in (8192, 8191) for c in candidates(Problem.linear(16, 1024, k))]
    assert {(parse(c.kernel).schedule, COLLECTIVE.splits_k(c)) for c in offered} == {
        ("stream_k", True),
        ("pingpong", False),
        ("cooperative", False),
        ("tensorop", False),
    }


SMALL = Problem.linear(16, 64, 64)
SMALL_BATCH = batched(SMALL, 4)


@pytest.mark.parametrize(
    ("problem", "uses_tma"),
    [
        pytest.param(SMALL, True, id="dense"),
        pytest.param(SMALL_BATCH, True, id="dense batches"),
        pytest.param(replace(SMALL_BATCH, a=Operand((64, 256, 1))), True, id="interleaved"),
        pytest.param(replace(SMALL, m=1, a=Operand((0, 192, 1))), True, id="slice of one row"),
        pytest.param(replace(SMALL, bias=Operand((0, 64, 1))), True, id="dense bias"),
        pytest.param(replace(SMALL_BATCH, bias=Operand((0, 0, 1))), True, id="vector bias"),
        pytest.param(replace(SMALL, bias=Operand((0, 128, 1)), beta=0), True, id="unread bias"),
        pytest.param(replace(SMALL, m=342, a=Operand((0, 192, 1))), True, id="slice of 128 KiB"),
        pytest.param(replace(SMALL, m=341, a=Operand((0, 192, 1))), False, id="a row less"),
        pytest.param(replace(SMALL, a=Operand((0, 192, 1))), False, id="slice of qkv"),
        pytest.param(replace(SMALL, a=Operand((0, 1, 24))), False, id="column-major slice"),
        pytest.param(replace(SMALL, b=Operand((0, 1, 128))), False, id="slice of the weight"),
        pytest.param(replace(SMALL, bias=Operand((0, 128, 1))), False, id="slice of a bias"),
        pytest.param(replace(SMALL_BATCH, a=Operand((2048, 64, 1))), False, id="batches apart"),
        pytest.param(replace(SMALL_BATCH, a=Operand((64, 64, 1))), False, id="batches overlap"),
        pytest.param(replace(SMALL_BATCH, b=Operand((0, 1, 64))), False, id="shared weight"),
        pytest.param(replace(SMALL_BATCH, bias=Operand((0, 64, 1))), False, id="shared bias"),
    ],
)
def test_on_blackwell_tma_reads_no_small_tensor_that_is_not_dense(problem, uses_tma):
    assert {"tensorop" not in c.kernel for c in candidates(problem, B200)} == {uses_tma}
    assert all(COLLECTIVE.can_run(c, problem, B200) for c in candidates(problem, B200))
    assert "tensorop" not in best(problem, H100).name


def test_on_blackwell_a_tma_kernel_is_not_reused_once_a_slice_is_small():
    large = replace(SMALL, m=4096, a=Operand((0, 192, 1)))
    tuned = candidates(large, B200)[0]
    assert COLLECTIVE.can_run(tuned, replace(large, m=342), B200)
    assert not COLLECTIVE.can_run(tuned, replace(large, m=16), B200)


def grid_of(candidate, problem, gpu):
    """As CUTLASS lays out a kernel that has a block for each tile."""
    kernel = parse(candidate.kernel)
    computed = kernel.as_computed(problem)
    x, y = kernel.grid(computed)
    if kernel.schedule == "tensorop":
        band = kernel.swizzle(candidate.swizzle, computed, gpu.sms)
        return x * band, -(-y // band), problem.batch
    x, y = (y, x) if candidate.raster == "along_n" else (x, y)
    return x * kernel.cluster_m, y * kernel.cluster_n, problem.batch


@pytest.mark.parametrize("arch", REFERENCE_GPUS)
@pytest.mark.parametrize(
    ("batch", "m", "n"),
    [
        (1, 9_000_000, 512),
        (1, 64 * 65535, 512),
        (1, 64 * 65535 + 1, 512),
        (1, 2**31 - 1024, 8),
        (1, 16, 64 * 65535),
        (1, 16, 9_000_000),
        (65535, 16, 64),
        (65536, 16, 64),
    ],
)
def test_a_kernel_runs_wherever_its_grid_fits_and_nowhere_else(arch, batch, m, n):
    gpu, k = REFERENCE_GPUS[arch], 63 if arch == "sm_90a" else 64  # Hopper's others are persistent
    problem = batched(Problem.linear(m, n, k), batch)
    offered = candidates(problem, gpu, SWIZZLES)
    assert bool(offered) == (COLLECTIVE.refusal(problem, gpu) is None)
    assert all(COLLECTIVE.can_run(candidate, problem, gpu) for candidate in offered)

    others = [c for rows in (16, 8192) for c in candidates(Problem.linear(rows, 8192, k), gpu)]
    for candidate in offered + others:
        x, y, z = grid_of(candidate, problem, gpu)
        fits = x < 2**31 and y < 2**16 and z < 2**16
        assert COLLECTIVE.can_run(candidate, problem, gpu) == (fits and bool(offered))


def test_the_swizzle_is_lowered_where_its_padding_would_cost_a_wave():
    kernel = parse("cutlass_tune_collective_sm90_bf16_tn_128x128x64_1x1_pingpong_bias_none")
    assert kernel.swizzle(8, Problem.linear(8192, 8192, 64), 132) == 8
    assert kernel.swizzle(8, Problem.linear(6 * 128, 8192, 64), 132) == 2
    assert kernel.swizzle(8, Problem.linear(3 * 128, 44 * 128, 64), 132) == 1


@pytest.mark.parametrize(
    ("problem", "alignments"),
    [
        (Problem.linear(512, 512, 1023), (1, 1, 1, 8)),
        (Problem.linear(512, 514, 1020, bias=True), (4, 4, 2, 2)),
        (replace(LINEAR, a=Operand((0, 4098, 1))), (2, 8, 1, 8)),
        (replace(LINEAR, b=Operand((0, 1, 4096), aligned=False)), (8, 1, 1, 8)),
        (replace(LINEAR, batch=2, a=Operand((2**24 + 4, 4096, 1))), (4, 8, 1, 8)),
        (Problem.linear(512, 50257, 768), (8, 8, 1, 1)),
    ],
)
def test_each_operand_gets_the_widest_access_that_it_allows(problem, alignments):
    assert {parse(c.kernel).alignments for c in candidates(problem)} == {alignments}


@pytest.mark.nvrtc
def test_our_tables_agree_with_cutlass_librarys():
    from cutlass_library import library

    for arch, kib in tensor_op_space.SHARED_KIB.items():
        assert library.SharedMemPerCC[int(arch.strip("sma_"))] == kib
    for kernel, epilogue in builder.SCHEDULES.values():
        assert f"cutlass::gemm::{kernel}" in library.KernelScheduleTag.values()
        assert f"cutlass::epilogue::{epilogue}" in library.EpilogueScheduleTag.values()


@pytest.mark.nvrtc
def test_a_kernel_is_not_launched_on_another_layout():
    from torch_cutlass_tune.kernels.collective.launch import call_for

    with pytest.raises(LaunchError, match="does not read the layout"):
        call_for(best(LINEAR), candidates(LINEAR)[0], LINEAR.gradients()[0], H100.sms)


def assert_built_cleanly(kernels, cache_dir):
    binaries = build_all(kernels, cache_dir)
    for kernel, binary in zip(kernels, binaries, strict=True):
        assert kernel.name.encode() in binary.code
        assert (binary.spill_bytes, binary.serialised) == (0, False)
        assert binary.registers > 0
        assert len(binary.code) < 2**21
    return binaries


@pytest.mark.nvcc
def test_a_hopper_and_an_ampere_kernel_build_into_small_libraries(shared_cache):
    from torch_cutlass_tune.kernels.collective import launch, library

    problem, a100 = Problem.linear(4000, 4096, 4096, bias=True), REFERENCE_GPUS["sm_80"]
    hopper = parse("cutlass_tune_collective_sm90_bf16_tn_128x192x64_2x1_pingpong_bias_row")
    ampere = best(problem, a100)
    binaries = assert_built_cleanly([hopper, ampere], shared_cache)

    # They load without torch's libraries or a driver, and both sides lay out the structs alike.
    _, exports = (library.load(binary.code) for binary in binaries)
    call = launch.call_for(ampere, Candidate("collective", ampere.name, 4, "along_m"), problem, 108)
    plan = exports.plan(call)
    along_m, along_n = ampere.grid(problem)
    assert (tuple(plan.grid), tuple(plan.cluster)) == ((4 * along_m, along_n // 4, 1), (1, 1, 1))
    assert (plan.shared_bytes, plan.workspace_bytes) == (ampere.stages * ampere.stage_bytes, 0)
    call.out = 0x1234567800
    assert bytes(ctypes.c_void_p(call.out)) in exports.params(call, plan).raw


@pytest.mark.nvcc
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100a"])
def test_the_kernels_of_other_architectures_build(arch, shared_cache):
    family, gpu = FAMILIES["collective"], REFERENCE_GPUS[arch]
    kernels = [parse(name) for name in family.kernels(replace(LINEAR, bias=BIASES[1]), gpu)]
    kernels += [best(problem, gpu) for problem in (*LINEAR.gradients(), Problem.linear(9, 9, 9))]
    assert_built_cleanly(kernels, shared_cache)
