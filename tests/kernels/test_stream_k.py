from dataclasses import replace

import pytest

from tests.helpers import H100
from tests.ops import OPS
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.calls import Call
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.kernels.cute.persistent import fused_space, space, stream_k
from torch_cutlass_tune.runtime.table import Bucket, Table
from torch_cutlass_tune.search import generator

CUTE = FAMILIES["cute"]
_, GRADIENT = Problem.linear(16384, 768, 768).gradients()


def offered(problem, **search):
    return [c for c in generator.rank(problem, H100, Search(**search)) if "_streamk_" in c.kernel]


def test_it_is_offered_where_whole_tiles_leave_sms_idle():
    assert offered(GRADIENT)
    assert offered(Problem.linear(2304, 2048, 16384))
    assert not offered(Problem.linear(8192, 8192, 8192))
    assert not offered(Problem.linear(16, 4096, 4096))


def test_it_is_not_offered_where_torch_forbids_a_split_of_k():
    assert not offered(GRADIENT, unsplit_dtypes=("bfloat16",))


def test_a_size_that_would_need_a_large_workspace_is_refused():
    candidate = offered(GRADIENT)[0]
    assert CUTE.can_run(candidate, replace(GRADIENT, k=8), H100)
    tall = Problem.linear(16384, 2**16, 768).gradients()[1]
    assert not CUTE.can_run(candidate, tall, H100)


def test_with_dynamic_shapes_it_is_not_taken_far_beyond_its_size():
    problem = Problem.linear(2048, 512, 16384)
    bucket = Bucket(problem, offered(problem)[0], limit=2048)
    table = Table((bucket,), "m", Call("mm", "bfloat16"), has_library=True)
    for m, is_ours in ((1500, True), (4096, True), (4100, False)):
        assert bool(table.look_up(replace(problem, m=m).sizes, H100)) == is_ours


@pytest.mark.parametrize("sms", [132, 17, 2])
def test_the_grid_keeps_to_the_usable_sms_and_the_workspace_stays(sms):
    for candidate in offered(GRADIENT):
        plan, full = (CUTE.plan(candidate, GRADIENT, count, 132) for count in (sms, 132))
        assert 0 < plan.kernels[0][1].grid[0] <= sms
        assert (plan.arguments, plan.workspace_bytes) == (full.arguments, full.workspace_bytes)


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", [None, "fp8", "int8"])
def test_the_largest_kernel_builds_cleanly(name):
    problem = OPS[name].problem(OPS[name].tensors(4096, 4096, 4096, "meta")) if name else GRADIENT
    kernels = (fused_space if name else space).kernels(problem)
    *_, largest = (kernel for kernel in kernels if stream_k.suits(kernel.plain))
    binary = build(largest.as_stream_k().source(), current_settings()).result()
    # With fewer than 168 at launch, the consumers' request for more would wait forever.
    assert (binary.registers, binary.spill_bytes, binary.serialised) == (168, 0, False)
