"""A convolution over an image's separate patches runs as a GEMM."""

import copy
import functools

import pytest
import torch
from torch import nn

import torch_cutlass_tune as tune

from .checks import assert_ours_run
from .hard_data import assert_as_exact_as_plain
from .test_combined import FORCED

# Each has a layer, the shape of its input, and the GEMM's M, N and K.
EMBEDDINGS = {
    "vit": (lambda: nn.Conv2d(3, 64, 16, 16), (2, 3, 48, 32), (12, 64, 768)),
    "a rim and an odd K": (lambda: nn.Conv2d(3, 32, 14, 14), (3, 3, 45, 30), (18, 32, 592)),
    "oblong": (lambda: nn.Conv2d(4, 40, (2, 4), (2, 4), bias=False), (1, 4, 8, 8), (8, 40, 32)),
    "one patch": (lambda: nn.Conv3d(3, 32, (2, 4, 4), (2, 4, 4)), (9, 3, 2, 4, 4), (9, 32, 96)),
    "a signal": (lambda: nn.Conv1d(1, 32, 16, 16), (2, 1, 80), (10, 32, 16)),
}
OTHERS = {
    "overlapping": lambda: nn.Conv2d(4, 32, 4, 2),
    "padded": lambda: nn.Conv2d(4, 32, 4, 4, padding=1),
    "dilated": lambda: nn.Conv2d(4, 32, 2, 2, dilation=2),
    "grouped": lambda: nn.Conv2d(4, 32, 4, 4, groups=2),
    "transposed": lambda: nn.ConvTranspose2d(4, 32, 2, 2),
    "many channels": lambda: nn.Conv2d(8, 32, 2, 2),
    "an odd width": lambda: nn.Conv2d(4, 30, 4, 4),
}
OPTIONS = FORCED | {"max_autotune_conv_backends": "ATEN"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def plain(layer):
    return torch.compile(layer, options={"cutlass_tune_enabled": False})


def as_on_a_gpu(layer, x):
    """Where Inductor adds the bias to the rounded product."""
    y = layer._conv_forward(x, layer.weight, None)
    return y if layer.bias is None else (y.movedim(1, -1) + layer.bias).movedim(-1, 1)


def sizes():
    return [(x.problem.m, x.problem.n, x.problem.k) for x in tune.decisions()]


@pytest.mark.parametrize("name", EMBEDDINGS)
@torch.no_grad()
def test_patches_are_the_rows_of_a_gemm(machine, name):
    make, shape, gemm = EMBEDDINGS[name]
    layer, x = make().to(machine.device, torch.bfloat16), machine.new(*shape)
    compiled, exact = torch.compile(layer, options=OPTIONS), copy.deepcopy(layer).double()
    stock = plain(layer if machine.device == "cuda" else functools.partial(as_on_a_gpu, layer))
    assert_as_exact_as_plain(actual := compiled(x), stock(x), exact(x.double()))
    assert actual.is_contiguous()
    assert_ours_run(machine, compiled, x, kinds=["_cute_"])
    assert sizes() == [gemm]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_stem_in_channels_last_with_any_batch_and_its_gradients(machine, dtype):
    def step(model, x):
        out = model(x := x.detach().requires_grad_())
        return out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], out.detach())

    model = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.Tanh(), nn.Conv2d(32, 8, 3))
    model.to(machine.device, dtype, memory_format=torch.channels_last)
    options = OPTIONS | {"cutlass_tune_dynamic_buckets": [256]}
    compiled, exact = torch.compile(model, options=options), copy.deepcopy(model).double()
    for batch in (3, 5):
        x = machine.new(batch, 3, 24, 24, dtype=dtype).to(memory_format=torch.channels_last)
        torch._dynamo.mark_dynamic(x, 0)
        runs = step(compiled, x), step(plain(model), x), step(exact, x.double())
        assert_as_exact_as_plain(*runs)
        assert_ours_run(machine, step, compiled, x, kinds=["_cute_"])
    assert {(n, k) for _, n, k in sizes()} == {(32, 48)}


@torch.no_grad()
def test_other_convolutions_stay_with_inductor(stand_in):
    def function(x):
        wide = nn.functional.conv2d(x[:, :4].float(), layers[0].weight.float(), stride=4)
        return wide, [layer(x[:, : layer.in_channels]) for layer in layers]

    layers, x = (
        [make().bfloat16() for make in OTHERS.values()],
        torch.randn(2, 8, 16, 16).bfloat16(),
    )
    torch.compile(function, options=OPTIONS)(x)
    assert not tune.decisions()
    assert sum(x.count for x in tune.summary().products) == len(OTHERS) + 1


READERS_OF_STRIDES = {
    "as_strided": lambda y: y[:, 0].as_strided((2, 4, 2), (512, 4, 2)) + 1,
    "a branch": lambda y: torch.cond(y[0, 0, 0, 0] > 9, torch.sin, torch.cos, (y.relu(),)),
    "its bits": lambda y: y.view(torch.int32),
}


@pytest.mark.parametrize("reader", READERS_OF_STRIDES)
@torch.no_grad()
def test_a_result_whose_strides_are_read_stays_with_inductor(stand_in, reader):
    def function(x):
        return READERS_OF_STRIDES[reader](layer(x))

    layer, x = nn.Conv2d(3, 32, 4, 4).bfloat16(), torch.randn(2, 3, 16, 16).bfloat16()
    compiled = torch.compile(function, options=OPTIONS | {"layout_optimization": False})
    actual, expected = (own(x).view(x.dtype) for own in (compiled, function))
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)
    assert not tune.decisions()


@pytest.mark.parametrize("cause", ["no kernel is allowed", "cuBLAS adds in float16"])
@torch.no_grad()
def test_where_the_gemm_would_not_do_it_stays_with_inductor(stand_in, request, cause):
    options = dict(OPTIONS)
    if cause == "no kernel is allowed":
        options["cutlass.cutlass_op_allowlist_regex"] = "nothing"
    else:
        allow = functools.partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
        allow(True)
        request.addfinalizer(lambda: allow(False))
    torch.compile(nn.Conv2d(3, 32, 4, 4).half(), options=options)(torch.randn(2, 3, 8, 8).half())
    assert [x.name.split()[0] for x in tune.summary().products] == ["convolution"]


@torch.no_grad()
def test_images_of_any_size_stay_with_inductor(stand_in):
    layer = nn.Conv2d(3, 32, 4, 4).bfloat16()
    compiled = torch.compile(layer, dynamic=True, options=OPTIONS)
    for x in (torch.randn(2, 3, size, 12).bfloat16() for size in (16, 23)):
        torch.testing.assert_close(compiled(x), layer(x), atol=0.02, rtol=0.02)
    assert not tune.decisions()
