import math
import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import tiling_of
from torch_cutlass_tune.search import geometry
from torch_cutlass_tune.search.explore import MAX_REPLACEMENTS, explore
from torch_cutlass_tune.search.plan import SearchPlan

from .recorded import RecordedScreen
from .strategies import problems, searches

LARGE = Problem.linear(4096, 4096, 4096)


def steady(seed, failing=0.0):
    """Each candidate has a time, or a failure, of its own."""

    def time_of(candidate):
        chance = random.Random(f"{seed}{candidate}")
        fails = chance.random() < failing
        return chance.choice(["crash", "timeout", "build"]) if fails else chance.uniform(5, 15)

    return time_of


@given(problems, searches, st.integers(), st.sampled_from([0, 0, 0.1, 0.5, 1]))
def test_all_phases_together_keep_to_the_cap(problem, search, seed, failing):
    plan = SearchPlan.make(problem, H100, search)
    screen = RecordedScreen(time_of := steady(seed, failing))
    found = explore(plan, screen)

    worked = [candidate for candidate in screen.tried if not isinstance(time_of(candidate), str)]
    assert [measurement.candidate for measurement in found.measured] == worked
    assert len(worked) <= plan.search.cap
    assert len(screen.tried) <= plan.search.cap + MAX_REPLACEMENTS
    assert len(found.failures) == len(screen.tried) - len(worked)
    assert {candidate.swizzle for candidate in screen.tried} <= set(search.swizzles)
    assert found.leaders == sorted(worked, key=time_of)[: len(found.leaders)]
    if not failing:
        assert len(worked) == len(plan.opening)
        if plan.search.families == ("cute",):
            assert len(worked) == min(plan.search.cap, len(plan.ranked))


@given(problems, searches, st.integers())
def test_each_phase_obeys_its_setting(problem, search, seed):
    plan = SearchPlan.make(problem, H100, search)
    screen = RecordedScreen(time_of := steady(seed))
    phases = {m.candidate: m.phase for m in explore(plan, screen).measured}
    assert plan.search.basin_probes or "probe" not in phases.values()
    assert set(screen.tried) <= set(plan.within_reach)

    rounds, seen = 0, []
    for batch in screen.batches:
        new = [candidate for candidate in batch if candidate not in seen]
        if "refinement" in map(phases.get, new):
            rounds += 1
            assert set(new) <= set(geometry.neighbours(min(seen, key=time_of), plan.within_reach))
        seen += new
    assert rounds <= plan.search.max_refine_iters


@given(st.integers(0, 8))
def test_a_cap_of_one_is_one_measurement_after_a_bounded_number_of_failures(failures):
    plan = SearchPlan.make(LARGE, H100, Search(1))
    screen = RecordedScreen(lambda c: "crash" if c in plan.ranked[:failures] else 5.0)
    found = explore(plan, screen)
    assert screen.tried == list(plan.ranked[: min(failures, MAX_REPLACEMENTS) + 1])
    assert len(found.measured) == len(found.leaders) == (failures <= MAX_REPLACEMENTS)
    assert screen.prepared == {plan.ranked[0]}


@given(searches, st.integers(0, 30))
def test_when_the_time_runs_out_what_was_timed_is_kept(search, time_for):
    plan = SearchPlan.make(LARGE, H100, search)
    found = explore(plan, RecordedScreen(steady(0), time_for))
    assert len(found.measured) == min(time_for, len(plan.opening))
    assert found.cut_short == (time_for < len(plan.opening))
    assert bool(found.leaders) == (time_for > 0)


def test_a_kernel_that_did_not_build_is_not_tried_in_another_order():
    plan = SearchPlan.make(
        LARGE, H100, Search(1, (1, 2, 4, 8), allow_regex="128x1[26][08]x64_1x1_ping")
    )
    screen = RecordedScreen(lambda c: "build" if c.kernel == plan.ranked[0].kernel else 5.0)
    assert len(explore(plan, screen).measured) == 1
    assert set(Counter(candidate.kernel for candidate in screen.tried).values()) == {1}


def test_a_card_that_slows_down_does_not_favour_the_first_batch():
    plan = SearchPlan.make(LARGE, H100, Search(max_refine_iters=0))
    best = list(plan.opening)[-1]
    screen = RecordedScreen(lambda c: (9 if c == best else 10) * 1.2 ** len(screen.batches))
    assert explore(plan, screen).leaders[0] == best


def test_refinement_walks_to_an_optimum_that_the_ranking_misses():
    def time_of(candidate):
        return 10 + abs(math.log(tiling_of(candidate).tile_n / 80))

    def best_width(iters):
        search = Search(12, allow_regex="_128x.*_2x1_pingpong", max_refine_iters=iters)
        found = explore(SearchPlan.make(LARGE, H100, search), RecordedScreen(time_of))
        return tiling_of(found.leaders[0]).tile_n

    assert best_width(5) == 80 < best_width(0)


def test_later_batches_are_built_while_the_first_is_timed():
    plan = SearchPlan.make(LARGE, H100, Search())
    prepared_early = []
    screen = RecordedScreen(lambda _: prepared_early.append(set(screen.prepared)) or 5.0)
    explore(plan, screen)
    assert prepared_early[0] >= {*screen.batches[0], *screen.batches[1]}


def test_a_search_ends_when_its_leader_reaches_the_limit_of_the_card():
    plan = SearchPlan.make(LARGE, H100, Search())
    at_limit, short = (explore(plan, RecordedScreen(lambda _: 100.0), None, x) for x in (99, 95))
    assert (len(at_limit.measured), at_limit.cut_short) == (8, False)
    assert len(short.measured) == 24


@given(problems, st.integers(), st.sampled_from([0, 0.01, 0.05, 0.3, 1]))
def test_only_what_may_be_timed_is_built(problem, seed, share):
    plan = SearchPlan.make(problem, H100, Search()).narrowed(share)
    screen = RecordedScreen(steady(seed))
    explore(plan, screen)
    near = {c for tried in screen.tried for c in geometry.neighbours(tried, plan.within_reach)}
    assert screen.prepared <= {*screen.tried, *near}
    assert len(screen.tried) == len(plan.opening)
