"""Between buckets, with the times of a residual layer on an H200."""

from tests.helpers import H100
from torch_cutlass_tune.core.decision import Candidate, Decision, Finalist
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.search.gaps import stretches


def decision(m, ours_us, aten_us, tile="128x192"):
    kernel = f"cutlass_tune_cute_sm90_bf16_tn_{tile}x64_1x1_pingpong_s5_bias_none"
    candidate = Candidate("cute", kernel, 2, "along_m")
    finalists = Finalist("cutlass", "ours", ours_us, ours_us), Finalist("aten", "mm", aten_us, 0)
    problem = Problem.linear(m, 768, 3072)
    return Decision(problem, "cutlass", "tuned", "", candidate, "ours", finalists=finalists)


def between(*decisions, allows_aten=True):
    return stretches(decisions[:-1], decisions[-1], "m", H100, allows_aten=allows_aten)


ONE_WAVE = 33 * 128  # rows of four tiles, on 132 SMs


def test_the_library_takes_the_sizes_just_after_a_second_wave_begins():
    buckets = decision(4096, 31, 35), decision(8192, 60, 70)
    before, (end, runner) = between(*buckets)
    assert before == (ONE_WAVE, buckets[-1])
    assert runner is None
    assert 5000 < end < 7000
    assert between(*buckets, allows_aten=False) == []


def test_a_large_gain_leaves_no_gap():
    assert between(decision(4096, 31, 62), decision(8192, 60, 120)) == []


def test_a_smaller_buckets_kernel_takes_the_sizes_that_its_tiles_fit():
    small, *others = (
        decision(2048, 17, 40, "128x96"),
        decision(4096, 31, 62),
        decision(8192, 60, 120),
    )
    before, (end, runner) = between(small, *others)
    assert before == (ONE_WAVE, others[-1])
    assert runner is small
    assert end == 49 * 128  # three waves of rows of eight tiles
