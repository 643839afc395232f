"""A residual stream is fused, and stays as exact as in plain torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F

import torch_cutlass_tune as tune

from .checks import assert_ours_run
from .hard_data import assert_as_exact_as_plain
from .test_combined import FORCED
from .traced import Traced

M, FEW, K = 160, 24, 64
NORMS = {
    "layer": lambda x: F.layer_norm(x, (K,)),
    "written out": lambda x: (
        ((y := x.float()) - y.mean(-1, True)) / (y.var(-1, keepdim=True) + 1e-5).sqrt()
    ).to(x.dtype),
    "rms": lambda x: x * (x.float().square().mean(-1, True) + 1e-6).rsqrt().to(x.dtype),
}
ENDS = {
    "a norm": lambda norm, states: norm(states[-1]),
    "the stream": lambda norm, states: states[-1],
    "all states": lambda norm, states: (norm(states[-1]), *states[1:]),
    "a mean": lambda norm, states: (norm(states[-1]), states[2].float().mean(-1, True)),
    "moments": lambda norm, states: (
        norm(states[-1]),
        *torch.var_mean(states[3].float(), -1, keepdim=True),
    ),
    "a row": lambda norm, states: (norm(states[-1]), states[2][1, 3] * 1.5),
}


def layers(norm="layer", end="a norm", count=6):
    def function(x, weights):
        states = [x]
        for w in weights[:count]:
            states.append(states[-1] + NORMS[norm](states[-1]) @ w)
        return ENDS[end](NORMS[norm], states)

    return function


def tensors(device="cpu", dtype=torch.bfloat16, offset=0, outlier=1, m=M):
    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(shape, generator=generator) for shape in ((2, m // 2, K), (12, K, K)))
    x[..., 3] *= outlier
    return (x + offset).to(device, dtype), (weights / 64).to(device, dtype)


def terms_added(function, dtype=torch.bfloat16, m=M):
    regions = Traced(function, *tensors(dtype=dtype, m=m)).regions
    return [sum(not x.is_broadcast for x in region.chains[0].sides) for region in regions]


def test_every_second_sum_is_stored_in_bfloat16_but_not_the_last():
    assert terms_added(layers(count=8)) == [2] * 3
    assert terms_added(layers(count=8), torch.float16) == []


def test_with_no_mean_to_take_out_it_is_every_fourth():
    assert terms_added(layers("rms", count=12)) == [4] * 2


@pytest.mark.parametrize("norm", ["layer", "written out", "rms"])
def test_with_few_rows_every_sum_is_stored_in_float32(norm):
    found = Traced(layers(norm, count=8), *tensors(m=FEW))
    epilogues = [region.traced_problem().epilogue for region in found.regions[:7]]
    assert [x.sides[0].dtype for x in epilogues] == ["bfloat16"] + ["float32"] * 6
    assert [[x.dtype for x in own.outputs] for own in epilogues] == [["float32"]] * 7
    assert terms_added(layers(norm, count=8), m=FEW) == [1] * 7


def test_a_sum_that_is_returned_is_fused_unless_a_layer_norm_reads_it():
    assert terms_added(layers("rms", "all states")) == [1] * 5
    assert terms_added(layers("layer", "all states")) == []


def test_a_start_that_is_computed_is_not_rounded():
    assert terms_added(lambda x, weights: layers(count=3)(x + x.flip(0), weights)) == []


@pytest.mark.parametrize(
    ("norm", "end", "count", "m"),
    [
        *(("layer", end, 12, M) for end in ("a norm", "the stream")),
        *(("layer", "a norm", count, M) for count in (3, 6)),
        ("written out", "a norm", 4, M),
        *(("rms", end, 12, M) for end in ("a norm", "all states")),
        *((norm, "a norm", 6, FEW) for norm in ("layer", "rms")),
    ],
)
@torch.no_grad()
def test_with_a_large_mean_and_with_outliers(machine, norm, end, count, m):
    function = layers(norm, end, count)
    compiled = torch.compile(function, options=FORCED)
    plain = torch.compile(function, options={"cutlass_tune_enabled": False})
    for data in ({}, {"offset": 0.7}, {"offset": 40}, {"outlier": 300}):
        inputs = tensors(machine.device, **data, m=m)
        exact = function(*(x.double() for x in inputs))
        assert_as_exact_as_plain(compiled(*inputs), plain(*inputs), exact)
    assert_ours_run(machine, compiled, *inputs, kinds=["_fused_"])


@pytest.mark.parametrize("start", ["a mean", "a massive channel", "an infinity"])
@torch.no_grad()
def test_a_mean_that_is_gone_or_is_an_outliers_does_no_harm(stand_in, start):
    def function(x, weights, bias):
        for layer, w in enumerate(weights[:6]):
            y = NORMS["layer"](x).nan_to_num(0) @ w
            x = x + (y + bias if layer == 0 else y)
        return x[..., 4:]

    (x, weights), bias = tensors(), torch.zeros(K, dtype=torch.bfloat16)
    bias[: K if start == "a mean" else 1] = -{"a mean": 40, "a massive channel": 4096}.get(start, 0)
    inputs = x - bias, weights * 8, bias
    inputs[0][0, 0, 0] += torch.inf if start == "an infinity" else 0
    plain = torch.compile(function, options={"cutlass_tune_enabled": False})(*inputs)
    exact = function(*(x.double() for x in inputs))
    assert_as_exact_as_plain(torch.compile(function, options=FORCED)(*inputs), plain, exact)
    assert any("sub" in decision.fused for decision in tune.decisions())


@pytest.mark.parametrize("end", ["a mean", "moments", "a row"])
@torch.no_grad()
def test_other_readers_get_the_mean_back(stand_in, end):
    function, inputs = layers(end=end), tensors(offset=40)
    _, *actual = torch.compile(function, options=FORCED)(*inputs)
    _, *exact = function(*(x.double() for x in inputs))
    torch.testing.assert_close(
        [x.double() for x in actual], [x.double() for x in exact], rtol=2**-8, atol=0
    )
    assert any("sub" in decision.fused for decision in tune.decisions())


def model_of(family, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": K, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 2 * K, "image_size": 32, "patch_size": 8, "vocab_size": 64}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False)
    model = transformers.AutoModel.from_config(config)
    positions = model.wpe.weight if family == "gpt2" else model.embeddings.position_embeddings
    positions.data += 1  # against a spread of about 0.03
    x = torch.randint(64, (9, 16)) if family == "gpt2" else torch.randn(9, 3, 32, 32).bfloat16()
    return model.to(device, torch.bfloat16), x.to(device)


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("family", ["gpt2", "vit"])
def test_models_whose_embeddings_have_a_large_mean(machine, family, trains):
    model, x = model_of(family, machine.device)

    def forward(model, x):
        return model(x).last_hidden_state

    def step(forward, model, x):
        with torch.set_grad_enabled(trains):
            out = forward(model.train(trains), x)
        if not trains:
            return out
        direction = torch.linspace(-1, 1, out.numel(), device=x.device).bfloat16().view_as(out)
        found = torch.autograd.grad(
            out, [*model.parameters()], direction.to(out), allow_unused=True
        )
        return out.detach(), torch.cat([own.flatten() for own in found if own is not None])

    compiled = torch.compile(forward, options=FORCED)
    plain = torch.compile(forward, options={"cutlass_tune_enabled": False})
    exact = step(forward, copy.deepcopy(model).double(), x.double() if family == "vit" else x)
    assert_as_exact_as_plain(step(compiled, model, x), step(plain, model, x), exact)
    with torch.set_grad_enabled(trains):
        assert_ours_run(machine, compiled, model, x, kinds=["_fused_"])
    assert trains or any(x.fused[:1] == ("add",) for x in tune.decisions())
