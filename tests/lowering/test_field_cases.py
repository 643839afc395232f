"""Inputs that have shown faults in similar systems, through torch.compile, for each family.

docs/testing.md lists where the other kinds of fault are tested.
"""

import pytest
import torch
import torch.nn.functional as F

import torch_cutlass_tune as tune
from tests.helpers import assert_matches

from .test_compile import MODE

pytestmark = pytest.mark.usefixtures("family")


def check(machine, function, *inputs, roundings=1):
    """The names of our kernels that compute it."""
    compiled = torch.compile(function, mode=MODE, dynamic=False)
    assert_matches(compiled(*inputs), function(*(x.double() for x in inputs)), roundings)
    launched = machine.launched(compiled, *inputs)
    assert launched == {d.candidate.kernel for d in tune.decisions() if d.candidate}
    return launched


def qkv(x):
    return torch.bmm(x[:, 0].transpose(0, 1), x[:, 1].permute(1, 2, 0))


CASES = {
    "views": (lambda *x: torch.addmm(*(y[:512, :512] for y in x)), [(1024, 1024)] * 3),
    "batch_stride_0": (lambda a, b: a @ b.mT.expand(3, -1, -1), [(3, 130, 72), (1, 264, 72)]),
    "a_by_itself": (lambda a: a @ a, [(264, 264)]),
    "a_by_its_transpose": (lambda a: a @ a.T, [(264, 72)]),
    "qkv": (qkv, [(200, 3, 5, 64)]),
}


@pytest.mark.parametrize("name", CASES)
def test_strides_and_shared_buffers(machine, name):
    function, shapes = CASES[name]
    assert check(machine, function, *(machine.new(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("n", "k", "offset"), [(72, 64, 1), (72, 1023, 0), (50257, 64, 0)], ids=["offset", "K", "N"]
)
def test_misaligned_operands(machine, family, n, k, offset):
    def function(x, w):
        return F.linear(x[offset:].view(40, k), w)

    launched = check(
        machine, function, machine.new(40 * k + offset), machine.new(n, k), roundings=2
    )
    assert bool(launched) == (family == "collective")
    assert launched or "not aligned" in tune.decisions()[0].reason


def test_a_side_input_that_is_added_through_a_view(machine, family):
    def function(x, w, side):
        return F.linear(x, w).view(128, 128, 128) + side

    inputs = machine.new(16384, 64), machine.new(128, 64), machine.new(128, 128, 128)
    with tune.config.patch(cutlass_tune_fuse_epilogues="always"):
        (kernel,) = check(machine, function, *inputs, roundings=3)
    assert ("_fused_" in kernel) == (family == "cute")


@pytest.mark.whole_card
def test_an_output_of_more_than_2_to_the_32_elements(machine):
    if machine.device == "cpu" or torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    x, w = machine.new(32768, 1024), machine.new(131072, 1024)
    compiled = torch.compile(lambda x, w: F.linear(x, w), mode=MODE)
    corners = [0, 16383, 16384, -1]
    assert_matches(compiled(x, w)[corners], F.linear(x[corners].double(), w.double()))
    assert machine.launched(compiled, x, w) == {tune.decisions()[0].candidate.kernel}


@pytest.mark.parametrize(
    "shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 8, 8), (8, 1, 8), (8, 8, 1), (1, 1, 1)]
)
def test_sizes_of_zero_and_one(machine, shape):
    m, n, k = shape
    launched = check(machine, lambda x, w: F.linear(x, w), machine.new(m, k), machine.new(n, k))
    assert launched or shape != (1, 8, 8)
