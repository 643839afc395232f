"""Products that share a launch: those of one input, and those that are summed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune

from .chains import assert_agrees
from .checks import assert_as_exact, assert_ours_run
from .graphs import accumulated
from .hard_data import assert_as_exact_as_plain
from .traced import Traced

M, N, K, RANK = 24, 96, 128, 16
OPTIONS = {"max_autotune_gemm": True}
FORCED = OPTIONS | {"cutlass_tune_fuse_epilogues": "always"}


def tensors(device="cpu", dtype=torch.bfloat16):
    shapes = {"x": (2, M // 2, K), "h": (2, M // 2, K), "skip": (2, M // 2, N), "bias": (N,)}
    shapes |= {"w": (N, K), "v": (N, K), "narrow": (32, K), "down": (RANK, K), "up": (N, RANK)}
    generator = torch.Generator().manual_seed(0)
    found = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return [x.mul(0.125 if x.dim() == 2 else 1).to(device, dtype) for x in found.values()]


class Layer:
    def __init__(self, *given):
        self.x, self.h, self.skip, self.bias, self.w, self.v, self.narrow, self.down, self.up = (
            given
        )

    def adapted(self, weight, scale=0.3, bias=None, x=None):
        adapter = lambda x: F.linear(F.linear(x, self.down), self.up) * scale  # noqa: E731
        return F.linear(self.x, weight, bias) + adapter(self.x if x is None else x)


def traced(function, dtype=torch.bfloat16):
    return Traced(lambda *given: function(Layer(*given)), *tensors(dtype=dtype))


linear = F.linear
# Each with the sizes of its combined problems.
CASES = {
    "three of one input": (
        lambda t: [linear(t.x, w) for w in (t.w, t.narrow, t.v)],
        ["24x(96+32+96)x128"],
    ),
    "four": (
        lambda t: [linear(t.x, w).relu() for w in (t.w, t.narrow, t.v, t.down)],
        ["24x(96+32+96)x128"],
    ),
    "one without a bias": (
        lambda t: [linear(t.x, t.w, t.bias), linear(t.x, t.narrow), linear(t.x, t.v, t.bias)],
        ["24x(96+32+96)x128"],
    ),
    "of two inputs": (lambda t: [linear(t.x, t.w), linear(t.h, t.v)], []),
    "wide ones that are reduced": (
        lambda t: [linear(t.x, w.repeat(3, 1)).amax(-1) for w in (t.w, t.v)],
        [],
    ),
    "an MLP in chunks": (
        lambda t: linear(linear(t.x, t.w).relu(), t.up.T) + linear(linear(t.h, t.v).relu(), t.up.T),
        [],
    ),
    "one needed before the next": (
        lambda t: [linear(t.x, t.w) @ t.up, linear(t.x, t.v)],
        [],
    ),
    "one that bounds the next": (
        lambda t: [
            y := linear(t.x, t.w).maximum(t.h[..., :1]),
            linear(t.x, t.narrow).maximum(y[..., :1]),
        ],
        [],
    ),
    "a difference with biases": (
        lambda t: linear(t.x, t.w, t.bias) - linear(t.h, t.v, t.bias.relu()),
        ["24x96x(128+128)"],
    ),
    "an adapter": (lambda t: F.gelu(t.adapted(t.w, bias=t.bias)), ["24x96x(128+16)"]),
    "a residual between them": (
        lambda t: 0.5 * (t.skip + linear(t.x, t.w)) + linear(t.h, t.v) / 1,
        [],
    ),
    "a residual before them": (
        lambda t: (t.skip + linear(t.x, t.w) * 0.5) + linear(t.h, t.v),
        ["24x96x(128+128)"],
    ),
    "a norm after a residual": (
        lambda t: F.layer_norm((t.skip + linear(t.x, t.w)) + linear(t.h, t.v), (N,)),
        ["24x96x(128+128)"],
    ),
    "a term that is also returned": (
        lambda t: [y := linear(t.x, t.w), y + linear(t.h, t.v)],
        [],
    ),
    "a term of another layout": (
        lambda t: t.adapted(t.w) + t.h @ t.v.T.contiguous(),
        ["24x96x(128+16)"],
    ),
    "two scales": (
        lambda t: t.adapted(t.w) + 2 * linear(t.h, t.v),
        ["24x96x(128+128)"],
    ),
    "a gate of adapted layers": (
        lambda t: F.silu(t.adapted(t.w)) * t.adapted(t.v, x=t.h),
        ["24x96x(128+16+16)"],
    ),
    "a gate whose scales differ": (
        lambda t: F.silu(t.adapted(t.w)) * t.adapted(t.v, 2.0, x=t.h),
        ["24x96x(128+16)", "24x96x(128+16)"],
    ),
    "adapted layers of one input": (
        lambda t: [t.adapted(t.w), t.adapted(t.v)],
        ["24x(16+16)x128", "24x(96+96)x(128+16)"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_combined(name):
    function, expected = CASES[name]
    found = traced(function)
    problems = (region.traced_problem() for region in found.regions)
    assert [str(x).split()[x.products] for x in problems if x.is_combined] == expected
    assert_agrees(found.run(), lambda *given: function(Layer(*given)), found.inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("offset", [0, 25, 40000])
@pytest.mark.parametrize("count", [2, 6])
def test_a_sum_before_a_norm_is_as_exact_as_in_plain_compile(count, offset, dtype):
    def function(xs, ws, biases):
        first, *others = map(linear, xs, ws, biases)
        return F.layer_norm(sum(others, first), (N,))

    torch.manual_seed(0)
    xs, ws, biases = (torch.randn(count, *shape) for shape in ((M, K), (N, K), (N,)))
    found = Traced(function, xs.to(dtype), (ws / 11).to(dtype), (biases + offset).to(dtype))
    exact = function(*(x.double() for x in found.inputs))
    assert_as_exact_as_plain(*(found.run_as_inductor(fused=x) for x in (True, False)), exact)
    ((_, stored),) = found.region.traced_problem().outputs()
    assert stored == ("bfloat16" if (count, dtype) == (2, torch.bfloat16) else "float32")


def test_products_are_not_summed_where_each_is_to_be_rounded():
    with inductor.patch(emulate_precision_casts=True):
        assert not any(x.traced_problem().sum for x in traced(lambda t: t.adapted(t.w)).regions)


def test_the_sum_of_two_products_stays_one_op_with_fusion_off(stand_in):
    compiled = torch.compile(lambda a, b, c, d: a @ b + c @ d, options=OPTIONS)
    with inductor.patch(cutlass_tune_fuse_epilogues=False):
        _, (code,) = run_and_get_code(compiled, *torch.randn(4, K, K).bfloat16())
    assert "_mm_plus_mm" in code


def combined():
    problems = [x.problem for x in tune.decisions() if x.candidate and x.problem.is_combined]
    return sorted((len(x.parts), x.products, len(x.terms)) for x in problems)


def test_a_sum_of_two_products_is_one_launch(machine):
    x, h, _, _, w, v, *_ = tensors(machine.device)
    inputs, function = (x[0], w.T, h[0], v.T), lambda a, b, c, d: a @ b + c @ d
    compiled = torch.compile(function, options=FORCED)
    assert_agrees(compiled(*inputs), function, inputs)
    assert len(machine.launched(compiled, *inputs)) == 1
    assert_ours_run(machine, compiled, *inputs, kinds=["_summed_"])


@torch.no_grad()
def test_a_sum_that_is_written_to_afterwards(stand_in):
    def function(xs, ws, skip):
        total = (xs[0] @ ws[0] + skip) + xs[1] @ ws[1] + xs[2] @ ws[2]
        before = total.amax(-1)
        return before, accumulated(total, skip).tanh()

    inputs = (
        torch.randn(3, M, K).bfloat16(),
        torch.randn(3, K, N).bfloat16() / 16,
        tensors()[2].view(M, N),
    )
    assert_agrees(torch.compile(function, options=FORCED)(*inputs), function, inputs)
    assert combined() == [(1, 1, 2)]


def decoder_of(family, device, rank=None):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": K, "intermediate_size": 2 * K, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    if rank:
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(r=rank, lora_alpha=24, target_modules="all-linear")
        lora.init_lora_weights = False
        model = peft.get_peft_model(model, lora)
    model = model.to(device, torch.bfloat16)
    return model, copy.deepcopy(model).double()


def hidden(model, x):
    return model(inputs_embeds=x).last_hidden_state


@torch.no_grad()
def test_q_k_and_v_are_one_launch_at_every_length(machine):
    model, exact = decoder_of("qwen3", machine.device)
    compiled = torch.compile(hidden, options=FORCED)
    with inductor.patch(cutlass_tune_dynamic_buckets=[64]):
        for turn, length in enumerate((24, 8)):
            torch._dynamo.mark_dynamic(x := machine.new(2, length, K), 1)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                assert_as_exact(compiled(model, x), hidden(model, x), hidden(exact, x.double()))
                assert_ours_run(machine, compiled, model, x, kinds=["_joined_"])
    assert set(combined()) == {(3, 1, 0)}


def test_a_lora_step(machine):
    model, exact = decoder_of("llama", machine.device, RANK)
    x, direction = machine.new(2, 2, M, K)

    def gradients(forward, model, x):
        out = forward(model, x := x.clone().requires_grad_())
        trained = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        found = torch.autograd.grad(out, trained, direction.to(out))
        return out.detach(), found[0], torch.cat([own.flatten() for own in found[1:]])

    compiled = torch.compile(hidden, options=FORCED)
    runs = [gradients(f, model, x) for f in (compiled, hidden)]
    for triple in zip(*runs, gradients(hidden, exact, x.double()), strict=True):
        assert_as_exact(*triple)
    assert_ours_run(machine, gradients, compiled, model, x, kinds=["_joined_summed_", "_gated_"])
    assert {(3, 1, 0), (3, 1, 1), (1, 2, 2), (1, 1, 3), (1, 1, 5)} <= {*combined()}


@torch.no_grad()
def test_quantised_weights_are_joined(machine):
    x, *weights = machine.new(M, K), *((machine.new(n, K) * 40).to(torch.int8) for n in (N, 32))
    inputs = x, *weights, machine.new(N), machine.new(32)

    def function(x, q, k, of_q, of_k):
        return linear(x, q.to(x.dtype)) * of_q, linear(x, k.to(x.dtype)) * of_k

    compiled = torch.compile(function, options=FORCED)
    assert_agrees(compiled(*inputs), function, inputs)
    assert_ours_run(machine, compiled, *inputs, kinds=["bf16s8_", "_joined_"])


def adapted_layers(*given):
    t = Layer(*given)
    return [F.gelu(t.adapted(weight)) for weight in (t.w, t.v)]


@pytest.mark.parametrize("is_dynamic", [False, True])
@torch.no_grad()
def test_where_a_combination_loses_its_gemms_are_fused_apart(stand_in, is_dynamic):
    stand_in.time_of = lambda x: 20.0 if "_joined" in x.kernel or "_summed" in x.kernel else 5.0
    inputs = tensors()
    for tensor in inputs[:1] * is_dynamic:
        torch._dynamo.mark_dynamic(tensor, 1)
    compiled = torch.compile(adapted_layers, options=OPTIONS)
    with inductor.patch(cutlass_tune_dynamic_buckets=[64]):
        assert_agrees(compiled(*inputs), adapted_layers, inputs)
    assert combined() == []
    assert any("erf" in decision.fused for decision in tune.decisions())
    assert any(decision.problem.is_combined for decision in tune.decisions())


@torch.no_grad()
def test_decisions_for_the_gemms_apart_are_still_served(stand_in):
    x, _, _, _, w, _, narrow, *_ = tensors()
    for weight in (w, narrow):
        torch.compile(linear, options=OPTIONS, dynamic=False)(x, weight)
    compiled = torch.compile(lambda x: [linear(x, w), linear(x, narrow)], options=OPTIONS)
    with inductor.patch(cutlass_tune_level=0, cutlass_tune_on_miss="error"):
        assert len(stand_in.launches_of(lambda: compiled(x))) == 2
