from dataclasses import replace

import pytest
from hypothesis import given

from tests.helpers import H100
from torch_cutlass_tune.core.decision import SWIZZLES
from torch_cutlass_tune.core.levels import LEVELS
from torch_cutlass_tune.core.problem import REFERENCE_GPUS, Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import tiling_of
from torch_cutlass_tune.search import generator, geometry
from torch_cutlass_tune.search.plan import SearchPlan, effective

from .strategies import problems, swizzle_lists

LARGE = Problem.linear(8192, 8192, 8192)
BOTH = ("collective", "cute")


def area(candidate):
    return tiling_of(candidate).tile_m * tiling_of(candidate).tile_n


def test_without_probes_the_opening_is_the_head_of_the_ranking():
    ranked = generator.rank(LARGE, H100, Search())
    for cap, length in ((0, 0), (1, 1), (None, 24), (100, 100)):
        plan = SearchPlan.make(LARGE, H100, Search(cap, basin_probes=False))
        assert list(plan.opening) == plan.shortlist == ranked[:length]


@given(problems, swizzle_lists)
def test_every_kind_and_a_wide_tile_is_probed_and_never_in_a_corner(problem, swizzles):
    plan = SearchPlan.make(problem, H100, Search(swizzles=swizzles, level=3))
    assert {geometry.kind_of(c) for c in plan.certain} == set(map(geometry.kind_of, plan.ranked))
    assert any(tiling_of(candidate).tile_n >= 192 for candidate in plan.certain)

    probes = [candidate for candidate, phase in plan.opening.items() if phase == "probe"]
    assert len(probes) <= len(set(map(geometry.kind_of, probes))) + 1
    for probe in probes:
        areas = {area(c) for c in plan.ranked if geometry.kind_of(c) == geometry.kind_of(probe)}
        assert len(areas) < 3 or min(areas) < area(probe) < max(areas)


def test_swapped_and_split_kernels_are_kinds_of_their_own():
    ranked = generator.rank(Problem.linear(16, 4096, 14336), H100, Search(families=BOTH))
    probes = geometry.probes(ranked)
    assert {(c.family, "swapped" in c.kernel, c.split > 1) for c in probes} == {
        ("cute", False, False),
        ("cute", True, True),
        *(("collective", swapped, split) for swapped in (False, True) for split in (False, True)),
    }


def test_neighbours_are_one_step_away_on_each_axis():
    ranked = generator.rank(LARGE, H100, Search(swizzles=SWIZZLES))
    centre = next(c for c in ranked if "128x128x64_2x1_pingpong" in c.kernel and c.swizzle == 4)
    near = geometry.neighbours(centre, ranked)
    assert {tiling_of(c).label[8:] for c in near if c.kernel != centre.kernel} == {
        "128x112x64_2x1_pingpong",
        "128x144x64_2x1_pingpong",
        "64x128x64_2x1_pingpong",
        "192x128x64_2x1_pingpong",
        "128x128x64_1x1_pingpong",
        "128x128x64_1x2_pingpong",
        "128x128x64_2x1_cooperative",
    }
    assert {(c.swizzle, c.raster == centre.raster) for c in near if c.kernel == centre.kernel} == {
        (2, True),
        (8, True),
        (4, False),
    }


def test_the_next_splits_are_neighbours():
    search = Search(families=("collective",), allow_regex="128x128x64_1x1_stream_k")
    ranked = generator.rank(Problem.linear(128, 1024, 16384), H100, search)
    centre = next(candidate for candidate in ranked if candidate.split == 4)
    assert {candidate.split for candidate in geometry.neighbours(centre, ranked)} == {3, 6}


def test_with_both_families_both_are_timed():
    assert {c.family for c in SearchPlan.make(LARGE, H100, Search(families=BOTH)).certain} == set(
        BOTH
    )


def test_a_small_cap_is_not_spent_on_one_kernel():
    assert len({c.kernel for c in SearchPlan.make(LARGE, H100, Search(10, SWIZZLES)).opening}) >= 4


@pytest.mark.parametrize(("cap", "builds"), [(3, 3), (20, 8), (None, 8), (48, 16)])
def test_few_slow_kernels_are_built_unless_the_cap_is_raised(cap, builds):
    plan = SearchPlan.make(LARGE, H100, Search(cap, families=("collective",)))
    assert len({candidate.kernel for candidate in plan.within_reach}) <= builds
    assert len(plan.opening) >= min(cap or 24, 2 * builds)


@pytest.mark.parametrize(
    ("share", "level_2", "level_1"),
    [(1, 24, 6), (0.3, 12, 6), (0.05, 8, 6), (0.01, 4, 4), (0, 1, 1)],
)
def test_a_lighter_problem_gets_fewer_candidates_under_the_same_search(share, level_2, level_1):
    for level, length in ((2, level_2), (1, level_1)):
        whole = SearchPlan.make(LARGE, H100, Search(level=level))
        plan = whole.narrowed(share)
        assert (len(plan.opening), plan.search) == (length, whole.search)
        assert plan.budget == (None if length == whole.search.cap else length)
        assert 1 <= plan.finalists <= min(length, whole.finalists)


def test_a_kernel_that_is_built_anyway_moves_up_but_not_from_far_behind():
    plan = SearchPlan.make(LARGE, H100, Search(basin_probes=False))
    near, far = plan.ranked[5], plan.ranked[-1]
    assert near not in plan.narrowed(0.01).opening
    opening = plan.narrowed(0.01, {near.kernel, far.kernel}).opening
    assert (next(iter(opening)), near in opening, far in opening) == (plan.ranked[0], True, False)


@pytest.mark.parametrize(
    ("share", "builds", "length"), [(1, 4, 7), (0.3, 2, 5), (0.01, 1, 2), (0, 1, 1)]
)
def test_a_survey_needs_few_builds_and_times_each_kernel_once(share, builds, length):
    whole = SearchPlan.make(LARGE, H100, Search())
    assert len(whole.as_survey(share).opening) == builds
    shared = {c.kernel for c in whole.ranked} - {c.kernel for c in whole.ranked[:12]}
    kernels = [c.kernel for c in whole.as_survey(share, shared).opening]
    assert len(kernels) == len(set(kernels)) == length
    assert kernels[0] == whole.ranked[0].kernel
    assert len(set(kernels) - shared) <= builds


def test_a_survey_stays_under_the_levels_cap_and_tries_more_than_one_schedule():
    whole = SearchPlan.make(LARGE, H100, Search(level=1))
    opening = whole.as_survey(1, {c.kernel for c in whole.ranked}).opening
    assert len(opening) == 6
    assert len({geometry.kind_of(candidate) for candidate in opening}) > 1


def test_a_kernel_that_cannot_be_built_gives_up_its_place():
    first, *rest = generator.rank(LARGE, H100, Search())
    plan = SearchPlan.make(
        LARGE, H100, Search(5, basin_probes=False), lambda c: c.kernel != first.kernel
    )
    assert plan.shortlist == [c for c in rest if c.kernel != first.kernel][:5]


def test_a_warm_start_comes_second_and_within_the_cap():
    plan = SearchPlan.make(LARGE, H100, Search(6))
    unlikely = plan.ranked[-1]
    other_layout = replace(unlikely, kernel=unlikely.kernel.replace("_tn_", "_nt_"))
    warm = plan.warm_started([other_layout, replace(unlikely, swizzle=8)])
    assert list(warm.opening.items())[:2] == [(plan.ranked[0], "ranked"), (unlikely, "warm_start")]
    assert len(warm.opening) == 6


def test_a_warm_start_changes_no_cap_of_one_and_adds_no_slow_build():
    for search in (Search(1), Search(families=("collective",))):
        plan = SearchPlan.make(LARGE, H100, search)
        assert plan.warm_started([plan.ranked[-1]]) == plan


def test_each_level_is_another_search():
    plans = [SearchPlan.make(LARGE, H100, Search(level=level)) for level in range(1, 5)]
    assert [len(plan.opening) for plan in plans] == [6, 24, 64, len(plans[-1].ranked)]
    assert [plan.search.families for plan in plans] == [("cute",)] * 2 + [BOTH] * 2
    assert len({LEVELS[level].rounds for level in range(1, 5)}) == 4


def test_equal_searches_are_equal_however_they_are_spelt():
    spelt_out = Search(24, families=("cute",), time_limit_s=60)
    assert effective(Search(), H100) == effective(spelt_out, H100)
    assert effective(Search(1), H100) == effective(Search(1, runoff=False), H100)
    assert effective(Search(time_limit_s=float("inf")), H100).time_limit_s is None


def test_the_levels_time_limit_allows_for_slow_builds():
    slow, fast = (effective(Search(), REFERENCE_GPUS[arch]) for arch in ("sm_80", "sm_90a"))
    assert slow.time_limit_s > 8 * 60 > fast.time_limit_s
