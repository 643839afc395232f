import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from torch_cutlass_tune import generator
from torch_cutlass_tune.decision import SWIZZLES, Candidate, Finalist
from torch_cutlass_tune.problem import Problem
from torch_cutlass_tune.search.contest import Rival, hold_contest
from torch_cutlass_tune.search.verdict import verdict
from torch_cutlass_tune.settings import Search

from .recorded import RecordedBench

PROBLEM = Problem.linear(4096, 4096, 4096)
ATEN, TRITON = Rival("aten", "aten mm"), Rival("triton", "triton_mm")
CANDIDATES = generator.shortlist(PROBLEM, H100, Search(cap=6))


@given(
    cap=st.integers(1, 60),
    swizzles=st.lists(st.sampled_from(SWIZZLES), min_size=1, max_size=6),
    sizes=st.tuples(st.integers(1, 20000), st.integers(1, 2000), st.integers(1, 2000)),
    seed=st.integers(),
)
def test_no_cap_is_exceeded_with_any_list_of_swizzles(cap, swizzles, sizes, seed):
    problem = Problem.linear(sizes[0], 8 * sizes[1], 8 * sizes[2])
    chance = random.Random(seed)
    bench = RecordedBench(lambda _: chance.uniform(5, 15))
    search = Search(cap, tuple(swizzles))
    decision = hold_contest(problem, generator.shortlist(problem, H100, search), [ATEN], bench)

    ours = {contestant for contestant in bench.timed if isinstance(contestant, Candidate)}
    assert (
        len(ours) == len(decision.measured) == min(cap, len(generator.rank(problem, H100, search)))
    )
    assert {measurement.swizzle for measurement in decision.measured} <= set(swizzles)
    assert decision.candidate is None or decision.candidate in bench.checked


def test_the_winner_comes_from_the_final_and_not_from_the_screening():
    lucky, steady = CANDIDATES[:2]
    bench = RecordedBench(
        lambda c: {lucky: 1.0, steady: 8.0}.get(c, 10.0), lambda c: {steady: 8.0}.get(c, 10.0)
    )
    assert hold_contest(PROBLEM, CANDIDATES, [ATEN, TRITON], bench).candidate == steady


def test_a_wrong_or_failing_candidate_never_wins():
    wrong, failing, right = CANDIDATES[:3]
    bench = RecordedBench(
        lambda c: {wrong: 1.0, failing: None, right: 8.0}.get(c, 10.0), wrong=[wrong]
    )
    decision = hold_contest(PROBLEM, CANDIDATES, [ATEN], bench)
    assert decision.candidate == right
    assert [failure.kind for failure in decision.failures] == ["launch", "wrong_result"]
    assert len(decision.measured) == 5


def test_when_every_candidate_fails_each_cause_is_given():
    bench = RecordedBench(lambda c: None if c == CANDIDATES[0] else 5.0, wrong=CANDIDATES)
    decision = hold_contest(PROBLEM, CANDIDATES, [ATEN], bench)
    assert (decision.winner, decision.source) == (None, "skipped")
    assert decision.reason.endswith("launch: refused; wrong_result: differs")


def test_there_is_no_verdict_if_aten_could_not_be_timed():
    bench = RecordedBench(lambda c: None if c == ATEN else 5.0)
    decision = hold_contest(PROBLEM, CANDIDATES, [ATEN, TRITON], bench)
    assert (decision.winner, decision.reason) == (None, "ATen could not be timed: launch: refused")


def test_a_near_tie_goes_to_the_better_ranked_candidate():
    first, second = CANDIDATES[:2]
    bench = RecordedBench(lambda c: {first: 8.01, second: 8.0}.get(c, 10.0))
    assert hold_contest(PROBLEM, CANDIDATES, [ATEN], bench).candidate == first


@pytest.mark.parametrize(
    ("time_us", "spaced_time_us", "winner", "reason"),
    [
        (90, 95, "cutlass", "1.11x ATen"),
        (99.5, 95, "aten", "is not 1% faster"),
        (90, 103, "aten", "another kernel runs between launches"),
    ],
)
def test_the_library_is_displaced_only_by_a_clear_win(time_us, spaced_time_us, winner, reason):
    library = [Finalist("aten", "slow", 150, 152), Finalist("aten", "fast", 100, 102)]
    chosen, why = verdict([*library, Finalist("cutlass", "ours", time_us, spaced_time_us)])
    assert chosen.backend == winner
    assert chosen.name != "slow"
    assert reason in why
