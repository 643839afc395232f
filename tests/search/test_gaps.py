"""Between buckets, with the times of a residual layer on an H200."""

from tests.helpers import H100
from torch_cutlass_tune.core.decision import Candidate, Decision, Finalist
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.search.gaps import gap

KERNEL = "cutlass_tune_cute_sm90_bf16_tn_128x192x64_1x1_pingpong_s5_bias_none"


def decision(m, ours_us, aten_us):
    candidate = Candidate("cute", KERNEL, 2, "along_m")
    finalists = Finalist("cutlass", "ours", ours_us, ours_us), Finalist("aten", "mm", aten_us, 0)
    problem = Problem.linear(m, 768, 3072)
    return Decision(problem, "cutlass", "tuned", "", candidate, "ours", finalists=finalists)


def test_the_library_takes_the_sizes_just_after_a_second_wave_begins():
    start, end = gap(decision(4096, 31, 35), decision(8192, 60, 70), "m", H100)
    assert start == 33 * 128  # rows of four tiles, on 132 SMs
    assert 5000 < end < 7000


def test_a_large_gain_leaves_no_gap():
    assert gap(decision(4096, 31, 62), decision(8192, 60, 120), "m", H100) is None
