import torch

from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.profiler.operands import View, make_sets, sets_to_rotate
from torch_cutlass_tune.profiler.timer import launches_per_sample


def test_sets_are_separate_random_aligned_and_leave_the_random_state_alone():
    left, right = View("x", (5, 8), (24, 1)), View("x", (8, 8), (1, 24), offset=8)
    state = torch.get_rng_state()
    sets = make_sets(Problem.linear(5, 8, 8), [left, right], torch.device("cpu"), 3)
    assert torch.equal(torch.get_rng_state(), state)
    for operands in sets:
        assert operands.tensor(left).data_ptr() % 16 == 0
        assert operands.tensor(right).data_ptr() - operands.tensor(left).data_ptr() == 16
    assert len({float(operands.tensor(right).float().std()) for operands in sets}) == 3


def test_a_sample_rotates_through_more_than_twice_the_l2():
    sets = sets_to_rotate(6 * 2**20, 50 * 2**20)
    assert sets == 17
    assert launches_per_sample(1000, 2e9, 6 * 2**20, sets) % sets == 0
    assert launches_per_sample(1000, 1e13, 2**30, 1) > 1
