"""MLPs as the transformers package writes them."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from .chains import assert_as_exact_as_eager

NAMES = ("gpt2", "vit", "bert", "llama", "gemma", "phi3")
GATED = ("llama", "gemma", "phi3")


class _BertMlp(torch.nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = up, down

    def forward(self, x):
        return self.down(self.up(x), x)


def mlp(name, width):
    transformers = pytest.importorskip("transformers")
    models = transformers.models
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 2}
    torch.manual_seed(0)
    if name == "gpt2":
        config = transformers.GPT2Config(n_embd=width, n_head=2, resid_pdrop=0.0)
        return models.gpt2.modeling_gpt2.GPT2MLP(4 * width, config)
    if name in GATED:
        module = getattr(getattr(models, name), f"modeling_{name}")
        config = getattr(transformers, f"{name.capitalize()}Config")(**sizes)
        return getattr(module, f"{name.capitalize()}MLP")(config)
    if name == "bert":
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0)
        bert = models.bert.modeling_bert
        return _BertMlp(bert.BertIntermediate(config), bert.BertOutput(config))
    config, vit = transformers.ViTConfig(**sizes), models.vit.modeling_vit
    if hasattr(vit, "ViTMLP"):
        return vit.ViTMLP(config)
    return _BertMlp(vit.ViTIntermediate(config), vit.ViTOutput(config))


def checkpointed(model):
    return functools.partial(checkpoint, model, use_reentrant=False)


def step(model, function, x, autocast=False):
    """The output, and the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = function(x)
    weights = torch.linspace(-1, 1, y.numel(), device=y.device).view_as(y).bfloat16()
    return y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], weights.to(y.dtype))


def assert_trains_as_eager(model, compiled, x, autocast=False):
    wide = copy.deepcopy(model).double()
    runs = (
        step(model, compiled, x, autocast),
        step(model, model, x, autocast),
        step(wide, wide, x.double()),
    )
    for triple in zip(*runs, strict=True):
        assert_as_exact_as_eager(*triple)
