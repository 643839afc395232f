"""Small models to export, and the export itself."""

import copy

import pytest
import torch
from torch import nn

WIDTH = 128
OPTIONS = {"max_autotune_gemm": True, "cutlass_tune_dynamic_buckets": [16, 256]}
FORCED = OPTIONS | {"cutlass_tune_fuse_epilogues": "always"}


def mlp(device):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH)
    return nn.Sequential(*layers).to(device, torch.bfloat16)


class Decoder(nn.Module):
    """One layer of Llama, as transformers has it."""

    def __init__(self, device):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**sizes, use_cache=False)
        self.model = transformers.LlamaModel(config).to(device, torch.bfloat16).eval()

    def forward(self, x):
        return self.model(inputs_embeds=x).last_hidden_state


def export(model, inputs, path, options, dynamic=()):
    """``dynamic`` are dimensions of the first input."""
    shapes = [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC), *[None] * len(inputs[1:])]
    with torch.no_grad():
        program = torch.export.export(model, (*inputs,), dynamic_shapes=shapes if dynamic else None)
        return torch._inductor.aoti_compile_and_package(
            program, package_path=str(path / "model.pt2"), inductor_configs=dict(options)
        )


def load(package):
    """As one that can be captured in a CUDA graph."""
    return torch._inductor.aoti_load_package(package, run_single_threaded=True)


@torch.no_grad()
def assert_agrees(actual, model, x, *others):
    eager, exact = model(x, *others), copy.deepcopy(model).double()(x.double(), *others)
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
    assert (actual.double() - exact).norm() <= 1.5 * (eager.double() - exact).norm()
