import itertools
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import H100
from torch_cutlass_tune.core.decision import Candidate, Finalist
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.search.drift import standard_error
from torch_cutlass_tune.search.plan import SearchPlan
from torch_cutlass_tune.search.runoff import MAX_PASSES, Rival
from torch_cutlass_tune.search.verdict import MARGIN, TIE, verdict

from .recorded import RecordedBench, RecordedScreen, tune
from .strategies import searches

PROBLEM = Problem.linear(4096, 4096, 4096)
ATEN = Rival("aten", "aten mm")
TEMPLATES = [Rival("triton", f"triton_mm {i}") for i in range(5)]
PLAN = SearchPlan.make(PROBLEM, H100, Search(cap=4, basin_probes=False, max_refine_iters=0))
CANDIDATES = PLAN.shortlist


def by_lot(seed, low=9.5, high=10.5):
    return lambda contestant: random.Random(f"{seed}{contestant}").uniform(low, high)


def run(time_of, final_time_of=None, rivals=(ATEN,), plan=PLAN):
    bench = RecordedBench(final_time_of or time_of)
    return tune(plan, list(rivals), RecordedScreen(time_of), bench), bench


@given(searches, st.integers(), st.integers())
def test_the_winner_comes_from_the_new_times_alone(search, early, late):
    plan = SearchPlan.make(PROBLEM, H100, search)
    decision, bench = run(by_lot(early, 1, 20), final := by_lot(late), [ATEN, *TEMPLATES], plan)
    times = {str(contestant): final(contestant) for contestant in bench.passes[0]}
    assert {f.name: f.time_us for f in decision.finalists} == times
    assert len(decision.measured) == len(plan.opening)

    fastest = min(times.values())
    if decision.winner == "aten":
        assert fastest > times[ATEN.name] * (1 - MARGIN)
    else:
        assert times[decision.choice] <= times[ATEN.name] * (1 - MARGIN)
        assert times[decision.choice] + 1 <= (fastest + 1) * (1 + TIE)


@given(searches, st.integers())
def test_without_a_runoff_one_pass_of_the_leader_and_all_rivals_decides(search, seed):
    plan = SearchPlan.make(PROBLEM, H100, search)
    noise = random.Random(seed)
    decision, bench = run(by_lot(seed), lambda _: noise.gauss(10, 1), [ATEN, *TEMPLATES], plan)
    ours = [contestant for contestant in bench.passes[0] if isinstance(contestant, Candidate)]
    if search.runoff and search.cap != 1:
        assert len(ours) > 1
        assert len(bench.passes) <= 1 + MAX_PASSES
    else:
        assert ours == [min(decision.measured, key=lambda m: m.time_us).candidate]
        assert (bench.screened, bench.passes) == ([], [[ATEN, *ours, *TEMPLATES]])


@given(st.integers())
def test_a_near_tie_goes_to_the_same_candidate_whatever_the_times(seed):
    ours = by_lot(seed, 8, 8.02)
    decision, _ = run(by_lot(seed), lambda c: 10.0 if c == ATEN else ours(c))
    assert decision.candidate == CANDIDATES[0]


def test_a_lead_within_the_noise_gets_more_passes_and_leaves_the_library_in_place():
    def jittering(jitter):
        signs = {c: itertools.cycle((1, -1, 0)) for c in CANDIDATES}
        for shift, cycle in enumerate(signs.values()):
            for _ in range(shift):
                next(cycle)
        return lambda c: 100.0 if c == ATEN else 98 + jitter * next(signs[c])

    quiet, bench = run(lambda _: 98.0, jittering(0.1))
    assert (quiet.winner, len(bench.passes)) == ("cutlass", 1)
    noisy, bench = run(lambda _: 98.0, jittering(15))
    assert (noisy.winner, len(bench.passes)) == ("aten", 1 + MAX_PASSES)
    assert "less than the noise" in noisy.reason


@pytest.mark.parametrize(("level", "rounds"), [(1, 5), (2, 5), (3, 21)])
def test_a_runoff_that_is_decided_ends_early_below_level_3(level, rounds):
    samples = []
    plan = SearchPlan.make(PROBLEM, H100, Search(level=level))
    run(lambda _: 9.0, lambda c: samples.append(c) or (10.0 if c == ATEN else 9.0), plan=plan)
    assert samples.count(ATEN) == rounds


def test_finalists_that_noise_cannot_tell_apart_get_the_whole_pass():
    samples, gauss = [], random.Random(0).gauss
    run(lambda _: 9.0, lambda c: samples.append(c) or gauss(200 if c == ATEN else 100, 3))
    assert samples.count(ATEN) == 11


def test_a_drift_that_all_share_is_not_noise():
    clocks = {c: itertools.cycle((1.0, 1.1, 1.2)) for c in (ATEN, *CANDIDATES)}
    decision, bench = run(lambda _: 98.0, lambda c: (100 if c == ATEN else 98) * next(clocks[c]))
    assert (decision.winner, len(bench.passes)) == ("cutlass", 1)


@pytest.mark.parametrize("early", [ATEN, CANDIDATES[0]], ids=str)
def test_a_step_of_the_clock_in_the_middle_round_favours_nobody(early):
    def clock(contestant):
        return iter([1.0] * 5 + [1.0 if contestant == early else 1.1] + [1.1] * 5)

    clocks = {c: clock(c) for c in (ATEN, *CANDIDATES)}
    decision, _ = run(lambda _: 100.0, lambda c: 100 * next(clocks[c]))
    times = [finalist.time_us for finalist in decision.finalists]
    assert times == pytest.approx([times[0]] * len(times), rel=TIE)
    assert decision.winner == "aten"


def test_the_claimed_noise_is_no_less_than_the_true_one():
    gauss = random.Random(0).gauss
    trials = [{name: [gauss(100, 2) for _ in range(11)] for name in "abcd"} for _ in range(300)]
    true = statistics.stdev(statistics.median(trial["a"]) for trial in trials)
    assert true <= statistics.mean(standard_error("a", trial) for trial in trials) <= 1.3 * true


def test_a_failing_candidate_never_wins():
    wrong, late, right = CANDIDATES[:3]
    decision, _ = run(
        lambda c: {wrong: "wrong_result", late: 1.0}.get(c, 9.0),
        lambda c: {wrong: 1.0, late: "launch", right: 8.0}.get(c, 10.0),
    )
    assert decision.candidate == right
    assert [failure.kind for failure in decision.failures] == ["wrong_result", "launch"]


def test_when_every_candidate_fails_each_cause_is_given():
    decision, bench = run(lambda c: "launch" if c == CANDIDATES[0] else "crash")
    assert (decision.winner, decision.source, bench.passes) == (None, "skipped", [])
    assert decision.reason.endswith("launch: refused; crash: refused")


def test_there_is_no_verdict_if_every_finalist_fails_in_the_runoff():
    decision, _ = run(lambda _: 5.0, lambda c: 10.0 if c == ATEN else "launch")
    assert decision.reason == "no CUTLASS candidate worked: launch: refused"


def test_there_is_no_verdict_if_aten_could_not_be_timed():
    decision, _ = run(lambda c: "launch" if c == ATEN else 5.0, rivals=[ATEN, *TEMPLATES])
    assert (decision.winner, decision.reason) == (None, "ATen could not be timed: launch: refused")


@pytest.mark.parametrize(
    ("times", "winner", "reason"),
    [
        ((90, 95), "cutlass", "1.11x ATen"),
        ((99.5, 95), "aten", "is not 1% faster"),
        ((90, 103), "aten", "another kernel runs between launches"),
        ((97, 95, 2), "aten", "less than the noise of 4.0 us"),
    ],
)
def test_the_library_is_displaced_only_by_a_clear_win(times, winner, reason):
    library = [Finalist("aten", "slow", 150, 152), Finalist("aten", "fast", 100, 102)]
    chosen, why = verdict([*library, Finalist("cutlass", "ours", *times)])
    assert chosen.backend == winner
    assert chosen.name != "slow"
    assert reason in why


def test_a_survey_that_clearly_beats_aten_does_not_settle_a_tie_among_our_kernels():
    noise, passes = random.Random(0), []
    for plan in (PLAN, PLAN.as_survey(1)):
        _, bench = run(by_lot(0), lambda x: 20 if x == ATEN else noise.gauss(10, 0.2), plan=plan)
        passes.append([len(entered) for entered in bench.passes])
    assert passes == [[5, 5], [3]]
