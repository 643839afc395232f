"""Rotary embeddings, norms for each head and repeated heads, in a projection's epilogue."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune

from .chains import assert_agrees
from .checks import assert_as_exact, assert_ours_run, error
from .hard_data import assert_as_exact_as_plain
from .test_combined import FORCED, OPTIONS, decoder_of, hidden
from .traced import Traced

B, S, H, D, K = 2, 12, 4, 32, 128


def tensors(device="cpu", offset=0):
    generator = torch.Generator().manual_seed(0)
    shapes = (B, S, K), (H * D, K), (H * D,), (D,), (1, S, D)
    x, w, bias, gain, angles = (torch.randn(shape, generator=generator) for shape in shapes)
    found = (x, w / 11, bias + offset, gain)
    return [*(own.to(device, torch.bfloat16) for own in found), angles.to(device)]


class Layer:
    def __init__(self, x, w, bias, gain, angles):
        self.x, self.w, self.gain = x, w, gain
        self.by_token = F.linear(x, w, bias).unflatten(-1, (H, D))
        self.q = self.by_token.transpose(1, 2)
        self.cos, self.sin = (own.to(x.dtype).unsqueeze(1) for own in (angles.cos(), angles.sin()))

    def rotated(self, x, cos=None, sin=None):
        half = x.shape[-1] // 2
        turned = torch.cat([-x[..., half:], x[..., :half]], -1)
        return x * (self.cos if cos is None else cos) + turned * (self.sin if sin is None else sin)

    def in_halves(self, x):
        (left, right), cos, sin = x.chunk(2, -1), self.cos[..., : D // 2], self.sin[..., : D // 2]
        return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)

    def normed(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.gain * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)


def interleaved(t):
    turned = torch.stack([-t.q[..., 1::2], t.q[..., ::2]], -1).flatten(-2)
    return t.q * t.cos + turned * t.sin


ROTATION = {"partner", "halves"}
# Each with the work across heads that is fused.
CASES = {
    "rotation": (lambda t: t.rotated(t.q), ROTATION),
    "before the transpose": (
        lambda t: t.rotated(t.by_token, t.cos.transpose(1, 2), t.sin.transpose(1, 2)),
        ROTATION,
    ),
    "in halves": (lambda t: t.in_halves(t.q), ROTATION),
    "scaled afterwards": (lambda t: t.rotated(t.q) * 0.3, ROTATION),
    "twice": (lambda t: t.rotated(t.rotated(t.q)), ROTATION),
    "a norm": (lambda t: t.normed(t.by_token), {"head_sum"}),
    "a norm, then rotation": (lambda t: t.rotated(t.normed(t.q)), {"head_sum", *ROTATION}),
    "a repeat": (lambda t: t.q.repeat_interleave(3, 1), {"repeat"}),
    "kept and repeated": (
        lambda t: [(k := t.rotated(t.q)).repeat_interleave(2, 1), k],
        {"repeat", *ROTATION},
    ),
    "repeated tokens": (lambda t: t.q.repeat_interleave(3, 2), set()),
    "repeated in turns": (lambda t: t.q.repeat(1, 3, 1, 1), set()),
    "halves of the tokens": (lambda t: torch.cat([-t.q[:, :, 6:], t.q[:, :, :6]], 2), set()),
    "uneven parts": (lambda t: torch.cat([-t.q[..., 8:], t.q[..., :8]], -1), set()),
    "a sum over heads": (lambda t: t.q / t.q.square().sum(1, keepdim=True), set()),
    "a layer norm": (lambda t: F.layer_norm(t.by_token, (D,)), set()),
    "a strided view of a half": (
        lambda t: t.in_halves(t.q)[..., :16].as_strided((S, 8), (D, 1)) + 1,
        set(),
    ),
    "interleaved": (interleaved, set()),
}


def across_heads(problem):
    return {"partner", "halves", "head_sum", "repeat"} & {*problem.fused_ops}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name):
    case, expected = CASES[name]
    function = lambda *given: case(Layer(*given))  # noqa: E731
    found = Traced(function, *tensors())
    assert {
        x for region in found.regions for x in across_heads(region.traced_problem())
    } == expected
    assert_agrees(found.run(), function, found.inputs)


@pytest.mark.parametrize("offset", [0, 25])
def test_they_are_as_exact_as_in_plain_compile(offset):
    def function(*given):
        t = Layer(*given)
        return t.rotated(t.normed(t.q))

    found = Traced(function, *tensors(offset=offset))
    assert [side.dtype for side in found.epilogue.sides[-2:]] == ["float32"] * 2
    exact = function(*(x.double() for x in found.inputs))
    assert_as_exact_as_plain(*(found.run_as_inductor(fused=x) for x in (True, False)), exact)


def attention(*given):
    t = Layer(*given)
    k, v = (F.linear(t.x, w).unflatten(-1, (2, D)).transpose(1, 2) for w in t.w.chunk(2))
    k, v = (x.repeat_interleave(2, 1) for x in (t.rotated(k), v))
    return F.scaled_dot_product_attention(t.rotated(t.q), k, v)


@torch.no_grad()
def test_no_kernel_runs_between_the_projections_and_attention(machine):
    inputs, compiled = tensors(machine.device), torch.compile(attention, options=FORCED)
    actual, (code,) = run_and_get_code(compiled, *inputs)
    assert_agrees(actual, attention, inputs)
    (kernel,) = machine.launched(compiled, *inputs)
    assert "_joined_" in kernel
    between = code.rpartition("    cutlass_tune_")[2].partition("torch.ops.aten._scaled_dot")[0]
    assert "_fused" not in between


@torch.no_grad()
def test_angles_that_a_kernel_makes_are_ready_in_time(stand_in):
    def function(*given):
        *given, angles = given
        t = Layer(*given, angles @ angles[0, :1].T.expand(D, D) / D)
        return t.rotated(t.q)

    inputs = tensors()
    assert_agrees(torch.compile(function, options=FORCED)(*inputs), function, inputs)
    assert any({*decision.fused} >= ROTATION for decision in tune.decisions())


@torch.no_grad()
def test_cosines_are_not_cast_again_after_their_table_has_changed(stand_in):
    def function(x, w, table):
        cos = table[:S].to(x.dtype)
        table[torch.arange(4)] = (cos @ w[:D, :D])[:4].float() * 5
        q = F.linear(x + table[0, 0].to(x.dtype) / 100, w).unflatten(-1, (H, D)).transpose(1, 2)
        return q * cos + torch.cat([-q[..., D // 2 :], q[..., : D // 2]], -1)

    (x, w, *_), table = tensors(), torch.randn(2 * S, D)
    actual = torch.compile(function, options=FORCED)(x, w, table.clone())
    assert error(actual, function(x, w, table).double()) < 0.02


@pytest.mark.parametrize("is_dynamic", [False, True])
@torch.no_grad()
def test_where_that_kernel_loses_the_gemms_are_tuned_without_their_heads(stand_in, is_dynamic):
    stand_in.time_of = lambda x: 20.0 if "_fused" in x.kernel else 5.0
    inputs = tensors()
    for tensor in (inputs[0], inputs[-1]) if is_dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    with inductor.patch(cutlass_tune_dynamic_buckets=[64]):
        assert_agrees(torch.compile(attention, options=OPTIONS)(*inputs), attention, inputs)
    assert {bool(x.problem.heads): x.winner for x in tune.decisions() if x.candidate} == {
        False: "cutlass"
    }


def test_the_gradients_of_qwen3(machine):
    model, exact = decoder_of("qwen3", machine.device)
    x, direction = machine.new(2, B, S, K)

    def gradients(forward, model, x):
        out = forward(model, x := x.clone().requires_grad_())
        found = torch.autograd.grad(out, [x, *model.layers.parameters()], direction.to(out))
        return out.detach(), found[0], torch.cat([own.flatten() for own in found[1:]])

    compiled = torch.compile(hidden, options=FORCED)
    runs = [gradients(f, model, x) for f in (compiled, hidden)]
    for triple in zip(*runs, gradients(hidden, exact, x.double()), strict=True):
        assert_as_exact(*triple)
    assert_ours_run(machine, gradients, compiled, model, x, kinds=["_joined_"])
    assert any({"head_sum", *ROTATION} <= {*x.fused} for x in tune.decisions())


@torch.no_grad()
def test_decoding_with_a_static_cache(machine):
    transformers = pytest.importorskip("transformers")
    model, exact = decoder_of("llama", machine.device)
    prompt, x = machine.new(B, S, K), machine.new(B, 1, K)

    def step(model, x, cache):
        return model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state

    compiled, found = torch.compile(step, options=FORCED), []
    for forward, own in ((step, exact), (step, model), (compiled, model)):
        cache = transformers.StaticCache(config=own.config, max_cache_len=2 * S)
        step(own, prompt.to(own.dtype), cache)
        found.insert(0, torch.cat([forward(own, x.to(own.dtype) * i, cache) for i in (1, -1)]))
    assert_as_exact(*found)
    assert_ours_run(machine, compiled, model, x, cache, kinds=["_joined_"])
    (joined,) = (x for x in tune.decisions() if x.problem.joined)
    assert len(joined.problem.parts) == 3
    assert {*joined.fused} >= ROTATION
