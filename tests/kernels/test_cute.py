from dataclasses import replace

import pytest

from tests.helpers import H100
from tests.ops import OPS
from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import FAMILIES, operands, source_of
from torch_cutlass_tune.kernels.cute.persistent import space
from torch_cutlass_tune.kernels.cute.persistent.kernel import PersistentKernel
from torch_cutlass_tune.kernels.cute.swapped import space as swapped_space
from torch_cutlass_tune.search import generator

LINEAR = Problem.linear(4096, 4096, 4096)
PROBLEMS = {
    "none": LINEAR,
    "row": replace(LINEAR, b=Operand((0, 4096, 1)), bias=Operand((0, 0, 1))),
    "matrix": replace(LINEAR, dtype="float16", a=Operand((0, 1, 4096)), bias=Operand((0, 4096, 1))),
    "strided": replace(
        LINEAR, a=Operand((0, 1, 4096)), b=Operand((0, 4096, 1)), bias=Operand((0, 1, 0))
    ),
}


@pytest.mark.parametrize("bias", PROBLEMS)
def test_a_name_spells_out_its_kernel_and_every_kernel_fits_in_shared_memory(bias):
    for kernel in space.kernels(PROBLEMS[bias]):
        assert kernel.bias == bias
        assert PersistentKernel.parse(kernel.name) == kernel
        assert kernel.store_buffers >= 1
        assert kernel.shared_bytes <= 227 * 1024


@pytest.mark.parametrize("tail", ["\n", "(); evil", "x"])
def test_other_text_is_not_a_name(tail):
    with pytest.raises(ValueError, match="not the name of a cute kernel"):
        PersistentKernel.parse(next(space.kernels(LINEAR)).name + tail)


def test_a_dimension_of_one_may_have_any_stride():
    a, b = operands.views(replace(LINEAR, m=1, k=100, a=Operand((0, 3, 1))))
    assert (a.k_major, a.sizes, a.strides[0]) == (True, (100, 1, 1), 104)
    assert b.k_major


def test_an_operand_shared_by_all_batches_is_one_matrix():
    a, b = operands.views(replace(LINEAR, batch=5, a=Operand((2**24, 4096, 1))))
    assert (a.sizes[2], a.strides[1], b.sizes[2]) == (5, 2**24, 1)


@pytest.mark.nvrtc
@pytest.mark.parametrize("bias", PROBLEMS)
def test_the_kernels_that_need_most_registers_build_cleanly(bias):
    kernels = list(space.kernels(PROBLEMS[bias]))
    hungriest = [
        max(
            (k for k in kernels if k.pingpong == pingpong),
            key=lambda k: (k.accumulators, k.cluster_m),
        )
        for pingpong in (False, True)
    ]
    pending = {kernel: build(kernel.source(), current_settings()) for kernel in hungriest}
    for kernel, future in pending.items():
        binary = future.result()
        assert binary.code.startswith(b"\x7fELF")
        assert kernel.name.encode() in binary.code
        # With fewer than 168 at launch, the consumers' request for more would wait forever.
        assert (binary.registers, binary.spill_bytes, binary.serialised) == (168, 0, False)


@pytest.mark.parametrize("bias", PROBLEMS)
def test_a_swapped_name_spells_out_its_kernel(bias):
    for kernel in swapped_space.kernels(PROBLEMS[bias]):
        assert FAMILIES["cute"].tiling(kernel.name) == kernel
        assert kernel.shared_bytes <= 227 * 1024


def test_a_grid_of_one_block_for_each_sm_leaves_no_room_for_a_second():
    small, *_, large = swapped_space.kernels(Problem.linear(16, 4096, 4096))
    blocks_that_fit = [228 * 1024 // (small.launch_bytes(n, 2, 132) + 1024) for n in (66, 128, 133)]
    assert [count > 1 for count in blocks_that_fit] == [True, False, True]
    assert small.launch_bytes(128, 4, 132) == small.shared_bytes  # such clusters would not all fit
    assert large.launch_bytes(128, 2, 132) == large.shared_bytes


@pytest.mark.parametrize("sms", [132, 20, 1])
def test_every_decode_size_has_a_swapped_kernel_whose_splits_fit(sms):
    for m in range(1, 129):
        for n, k in ((8, 8), (4096, 4096), (128256, 64)):
            problem, gpu = Problem.linear(m, n, k), replace(H100, sms=sms)
            kernels = swapped_space.kernels(problem)
            splits = {x: swapped_space.splits(x, problem, gpu) for x in kernels}
            assert any(splits.values())
            assert all(s <= min(sms, -(-k // x.tile_k)) for x in splits for s in splits[x])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kernel_runs_other_sizes_but_no_other_layout_dtype_or_bias(family):
    tuned = Problem.linear(64, 512, 512, bias=True)
    unfit = [
        replace(tuned, b=Operand((0, 512, 1))),
        replace(tuned, a=Operand((0, 512, 1), aligned=False)),
        replace(tuned, dtype="float16"),
        replace(tuned, bias=Operand((0, 512, 1))),
        replace(tuned, bias=None),
        replace(tuned, m=0),
        Problem.linear(64, 512, 511, bias=True),
        Problem.linear(64, 511, 512, bias=True),
    ]
    for candidate in generator.rank(tuned, H100, Search(families=(family,))):
        assert FAMILIES[family].can_run(candidate, replace(tuned, m=1), H100)
        assert not any(FAMILIES[family].can_run(candidate, other, H100) for other in unfit)


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", OPS)
def test_each_op_builds_cleanly_in_both_kernels(name):
    op = OPS[name]
    problem = op.problem(op.tensors(4096, 4096, 4096, "meta"))
    *_, largest = swapped_space.kernels(problem)
    sources = [source_of(generator.rank(problem, H100, Search())[0], problem), largest.source()]
    for future in [build(source, current_settings()) for source in sources]:
        assert (future.result().spill_bytes, future.result().serialised) == (0, False)
