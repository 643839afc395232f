"""Runs the examples of docs/using-it-with.md, as the page has them, on tiny random models."""

import copy
import re

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import ROOT, our_kernels_profiled

from .fusion.checks import error

BF16 = torch.bfloat16
TOLERANCE = 0.03  # of the relative error, where both sides round to bfloat16
PAGE = ROOT / "docs/using-it-with.md"


def blocks_by_heading():
    parts = re.split(r"^#+ (.*)\n", PAGE.read_text("utf-8"), flags=re.MULTILINE)
    return [
        (heading, block)
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
        for block in re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    ]


class Example:
    """Runs the page's first block, then a heading's up to its last paragraph, which a call runs."""

    def __init__(self, heading, **names):
        (_, preamble), *blocks = blocks_by_heading()
        set_up, self._call = dict(blocks)[heading].rsplit("\n\n", 1)
        self.names = names
        tune.disable()  # so that the page has to turn it on
        exec(preamble + set_up, names)

    def __call__(self):
        exec(self._call, self.names)

    def __getitem__(self, name):
        return self.names[name]


@pytest.fixture(autouse=True)
def _fused_and_seeded():
    """At these sizes, a contest on a GPU might go either way."""
    torch.manual_seed(0)
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        yield


def assert_covered(machine, call, fused):
    """Our kernels run every bfloat16 product but attention, with these ops."""
    call()
    if machine.device == "cpu":
        launched = machine.launched(call)
    else:
        call()  # Inductor records its CUDA graphs in the second call
        launched = our_kernels_profiled(call)
    ours = [decision for decision in tune.decisions() if decision.winner == "cutlass"]
    assert launched
    assert launched == {decision.candidate.kernel for decision in ours}
    assert fused <= {op for decision in ours for op in decision.fused}
    others = [x.name for x in tune.summary().products if x.winner != "cutlass"]
    assert not [x for x in others if "bfloat16" in x and "attention" not in x]


LLAMA_FUSES = {"join", "halves", "exp"}  # Q, K and V; the rotary embedding; the gate


@pytest.fixture
def llama(machine):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    return model.to(machine.device).eval()


@pytest.fixture
def tokens(machine):
    return torch.randint(3, 256, (2, 16), device=machine.device)


def test_every_example_has_a_test():
    _, *headings = (heading for heading, _ in blocks_by_heading())
    assert [x for x in headings if f"test_{x.replace('.', '_')}" not in globals()] == []
    assert len(set(headings)) == len(headings)


def test_transformers(machine, llama, tokens):
    example = Example("transformers", model=llama, tokens=tokens)
    assert_covered(machine, example, LLAMA_FUSES)
    assert error(example["logits"], llama(tokens).logits.detach()) < TOLERANCE


def test_generate(machine, llama, tokens, monkeypatch):
    if machine.device == "cpu":  # where generate would not compile
        compile_config = pytest.importorskip("transformers").CompileConfig
        monkeypatch.setattr(compile_config, "_compile_all_devices", True)
        llama.generation_config.compile_config = compile_config()
    example = Example("generate", model=llama, tokens=tokens)
    assert_covered(machine, example, LLAMA_FUSES)
    assert {d.problem.m for d in tune.decisions() if d.winner == "cutlass"} == {len(tokens)}

    # A near-tie may go to another token, so each need only be about as likely as eager's best.
    output, length = example["output"], tokens.shape[1]
    logits = llama(output[:, :-1]).logits[:, length - 1 :].detach().float()
    chosen = logits.gather(2, output[:, length:, None])
    assert chosen.shape[1] > 1
    assert (logits.amax(2, keepdim=True) - chosen).max() < 0.1 * logits.std()


def test_peft(machine, llama, tokens):
    pytest.importorskip("peft")

    def adapters(model):
        return [weight for weight in model.parameters() if weight.requires_grad]

    example = Example("peft", model=llama.train(), tokens=tokens)
    for weight in adapters(llama):
        torch.nn.init.normal_(weight, std=0.05)  # half start as zero, which would hide the others
    eager = copy.deepcopy(llama)
    eager(tokens, labels=tokens).loss.backward()
    assert_covered(machine, example, {"sum"})
    for ours, theirs in zip(adapters(llama), adapters(eager), strict=True):
        assert error(ours.grad, theirs.grad) < TOLERANCE


def test_torchao(machine, llama, tokens):
    pytest.importorskip("torchao")
    example = Example("torchao", model=llama, tokens=tokens)
    assert_covered(machine, example, LLAMA_FUSES)
    assert {d.problem.b_dtype for d in tune.decisions() if d.winner == "cutlass"} == {"int8"}
    with torch.no_grad():
        assert error(example["logits"], llama(tokens).logits) < TOLERANCE


def test_diffusers(machine):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 0, "num_single_layers": 2, "in_channels": 16}
    sizes |= {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    pipe = diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(**sizes).to(machine.device, BF16).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"]),
    )
    request = {"prompt_embeds": machine.new(2, 8, 32), "pooled_prompt_embeds": machine.new(2, 32)}
    request |= {"latents": machine.new(2, 16, 16), "height": 64, "width": 64}
    request |= {"num_inference_steps": 2, "output_type": "latent"}
    expected = pipe(**request).images
    example = Example("diffusers", pipe=pipe, request=request)
    assert_covered(machine, example, {"join", "tanh"})
    noise = request["latents"]  # which is most of the result, and would hide an error
    assert error(example["images"] - noise, expected - noise) < TOLERANCE


def test_timm(machine):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "depth": 1, "embed_dim": 64, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **sizes).to(machine.device, BF16)
    images = machine.new(8, 3, 32, 32)
    example = Example("timm", model=model, images=images)
    assert_covered(machine, example, {"erf"})
    assert error(example["logits"], model(images).detach()) < TOLERANCE


def test_torch_export(machine, llama, tokens, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake = request.getfixturevalue("driver") if machine.device == "cpu" else None
    example = Example("torch.export", model=llama, tokens=tokens)
    call = (lambda: fake.run(lambda _: example(), tokens)) if fake else example
    assert_covered(machine, call, LLAMA_FUSES)
    assert error(example["logits"], llama(tokens).logits.detach()) < TOLERANCE
