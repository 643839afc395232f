from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from torch_cutlass_tune.core.decision import RASTERS, SWIZZLES
from torch_cutlass_tune.core.problem import REFERENCE_GPUS, Operand, Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import FAMILIES, tiling_of
from torch_cutlass_tune.search.generator import rank, refusal

LARGE = Problem.linear(8192, 8192, 8192)


def test_kernels_are_crossed_with_every_swizzle_and_raster_order():
    candidates = rank(LARGE, H100, Search(swizzles=SWIZZLES))
    kernels = {candidate.kernel for candidate in candidates}
    assert len(set(candidates)) == len(candidates) == len(kernels) * len(SWIZZLES) * len(RASTERS)


def test_orders_that_cannot_differ_are_listed_once():
    candidates = rank(Problem.linear(64, 256, 64), H100, Search(swizzles=SWIZZLES))
    assert len(candidates) == len({candidate.kernel for candidate in candidates}) > 0


def test_a_swizzle_wider_than_the_grid_is_a_duplicate():
    search = Search(swizzles=SWIZZLES, allow_regex="128x128x64_1x1_pingpong")
    candidates = rank(Problem.linear(256, 65536, 64), H100, search)
    assert {c.swizzle for c in candidates if c.raster == "along_n"} == {1, 2}
    assert {c.swizzle for c in candidates if c.raster == "along_m"} == set(SWIZZLES)


def test_the_ranking_follows_the_shape():
    def best(problem):
        return tiling_of(rank(problem, H100, Search())[0])

    assert best(LARGE).tile_m * best(LARGE).tile_n >= 128 * 192
    assert best(Problem.linear(16, 4096, 4096)).tile_m == 16
    assert best(Problem.linear(8192, 3072, 768).gradients()[1]).schedule == "swapped"
    assert best(Problem.linear(16384, 4096, 256)).pingpong


def test_the_regexes_filter_by_kernel_name():
    names = {
        c.kernel for c in rank(LARGE, H100, Search(allow_regex="pingpong", deny_regex="_2x1_"))
    }
    assert names
    assert all("pingpong" in name and "_2x1_" not in name for name in names)


operands = st.builds(
    Operand,
    st.tuples(*[st.sampled_from([0, 1, 1, 7, 8, 4096, 2**33])] * 3),
    st.sampled_from([True, True, True, False]),
)
sizes = st.sampled_from([0, 1, 7, 8, 8, 64, 1000, 4096])


@pytest.mark.parametrize("gpu", REFERENCE_GPUS.values(), ids=REFERENCE_GPUS)
@pytest.mark.parametrize("family", FAMILIES)
@given(st.builds(Problem, st.just("baddbmm"), st.just("float16"), *[sizes] * 4, *[operands] * 3))
def test_a_problem_has_either_candidates_or_a_reason(gpu, family, problem):
    search = Search(families=(family,))
    assert bool(rank(problem, gpu, search)) != bool(refusal(problem, gpu, search))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"k": 0}, "empty"),
        ({"m": 2**31}, "above"),
        ({"alpha": 0.0}, "alpha is 0"),
        ({"beta": float("inf")}, "finite"),
        ({"a": Operand((0, 16384, 2))}, "A is contiguous in neither dimension"),
        ({"a": Operand((0, 0, 1))}, "A has overlapping rows"),
        ({"b": Operand((0, 1, 8196))}, "B is not aligned: its stride 8196"),
        ({"batch": 2, "b": Operand((2**26 + 4, 1, 8192))}, "batch stride"),
    ],
)
def test_each_refusal_names_its_cause(changes, reason):
    assert reason in refusal(replace(LARGE, **changes), H100, Search())


BOTH = ("collective", "cute")


def families_in(candidates):
    return {candidate.family for candidate in candidates}


@pytest.mark.parametrize("gpu", REFERENCE_GPUS.values(), ids=REFERENCE_GPUS)
def test_the_default_family_is_cute_on_hopper_and_collective_elsewhere(gpu):
    assert families_in(rank(LARGE, gpu, Search())) == {"cute" if gpu == H100 else "collective"}


@pytest.mark.parametrize("gpu", REFERENCE_GPUS.values(), ids=REFERENCE_GPUS)
def test_from_level_3_every_family_that_fits_the_gpu_races(gpu):
    expected = set(BOTH) if gpu == H100 else {"collective"}
    assert families_in(rank(LARGE, gpu, Search(level=3))) == expected
    assert families_in(rank(LARGE, gpu, Search(level=4, families=BOTH[:1]))) == {"collective"}


def test_a_refusal_names_the_family_that_would_do():
    misaligned = Problem.linear(512, 512, 1023)
    assert "add 'collective' to cutlass_tune_families" in refusal(misaligned, H100, Search())
    assert families_in(rank(misaligned, H100, Search(families=BOTH))) == {"collective"}
    assert "cutlass_tune_families" not in refusal(replace(LARGE, k=0), H100, Search())


def test_a_product_with_a_vector_is_not_advised_to_add_a_family():
    by_vector = Problem(
        "bmm", "bfloat16", 4, 40, 1, 64, Operand((2560, 64, 1)), Operand((64, 1, 0))
    )
    reason = refusal(by_vector, H100, Search())
    assert "reduction" in reason
    assert "collective" not in reason
