"""The benchmark's whole models: those of ``transformers``, with random weights."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

NEW_TOKENS = 64

_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "num_hidden_layers": 4,  # of its 32, which are all alike
}
_LLAMA_3_2_1B = _LLAMA_3_8B | {  # 4 of its 16 layers
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
_QWEN3_30B_A3B = {  # the other sizes are the configuration's defaults
    "head_dim": 128,
    "norm_topk_prob": True,
    "num_hidden_layers": 2,  # of its 48
    "vocab_size": 6400,  # cut alike, so that the head keeps its share of a training step
}
_NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    """A class of ``transformers``."""
    shape: tuple[int, ...]
    """Of its input: tokens, or with four sizes, images."""
    work: Literal["inference", "training", "generate"] = "inference"
    config: dict[str, Any] = field(default_factory=dict)
    mask_length: int | None = None
    """If given, it gets an attention mask, which a traced encoder needs for fused attention."""
    lora_rank: int | None = None
    """If given, only peft's adapters on the linear layers are trained."""
    first_length: int | None = None
    """If given, its length is dynamic, and it is compiled for so many tokens before it is timed."""
    quantised: Literal["int8", "int4"] | None = None
    """If given, torchao quantises the weights of its linear layers."""

    def build(self, device: torch.device) -> tuple[Any, Tensor]:
        """The module in bfloat16, and its input. The same each time."""
        import transformers

        kind = getattr(transformers, self.architecture)
        config = kind.config_class(**self.config, attn_implementation="sdpa")
        config.use_cache = self.work == "generate"
        torch.manual_seed(0)
        with device:
            module = kind(config).to(torch.bfloat16).train(self.work == "training")
            # Unless it is named, GPT-2 logs which loss it takes, and that splits the graph.
            module.loss_type = "ForCausalLM"
            if self.lora_rank:
                module = _with_lora(module, self.lora_rank)
            if len(self.shape) == 4:
                return module, torch.randn(self.shape, dtype=torch.bfloat16)
            return module, torch.randint(config.vocab_size, self.shape)

    def quantise(self, module: Any) -> Any:
        """A copy. ``module`` is given the values that its weights stand for."""
        from torchao import quantization as ao

        config = ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
        if self.quantised == "int4":
            config = ao.Int4WeightOnlyConfig(
                int4_packing_format="tile_packed_to_4d", set_inductor_config=False
            )
        ao.quantize_(narrow := copy.deepcopy(module), config)
        for own, other in zip(module.modules(), narrow.modules(), strict=True):
            if isinstance(own, torch.nn.Linear):
                identity = torch.eye(own.in_features).to(own.weight)
                own.weight.data = F.linear(identity, other.weight).detach().T.contiguous()
        return narrow

    def step(self, module: Any, x: Tensor, options: dict[str, Any] | None) -> Callable[[], Tensor]:
        """One step, compiled with ``options`` or else eager. It returns what is checked."""
        if self.work == "generate":
            from transformers import StaticCache

            # One for all calls: at new addresses, Inductor would record its CUDA graphs again.
            cache = StaticCache(config=module.config, max_cache_len=x.shape[1] + NEW_TOKENS)
            return functools.partial(_generate, module, x, cache, options)
        forward: Any = _loss if self.work == "training" else _output
        step = _train if self.work == "training" else _infer
        if options is not None:
            forward = torch.compile(forward, dynamic=False, options=options)
        if self.mask_length:
            mask = torch.ones(len(x), self.mask_length, dtype=torch.long, device=x.device)
            forward = functools.partial(forward, attention_mask=mask)
        if options is None or not self.first_length:
            return functools.partial(step, forward, module, x)
        waiting, x = [x[:, : self.first_length].clone()], x.clone()
        for tokens in (*waiting, x):  # both, in case one of Inductor's guards asks for a new graph
            torch._dynamo.mark_dynamic(tokens, 1)

        def at_another_length() -> Tensor:
            if waiting:
                step(forward, module, waiting.pop())
            return step(forward, module, x)

        return at_another_length


def _with_lora(module: Any, rank: int) -> Any:
    """Adapters in the model's dtype, and random, as in the course of training."""
    import peft

    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(module, config, autocast_adapter_dtype=False)


def _output(module: Any, x: Tensor, **more: Tensor) -> Tensor:
    return module(x, **more)[0]


def _loss(module: Any, x: Tensor) -> Tensor:
    return module(x, labels=x).loss


@torch.no_grad()
def _infer(forward: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    return forward(module, x)


def _train(forward: Callable[..., Tensor], module: Any, x: Tensor) -> Tensor:
    """The first parameter's gradient has come through every layer."""
    torch.compiler.cudagraph_mark_step_begin()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.autograd.grad(forward(module, x), trained)[0]


@torch.no_grad()
def _generate(module: Any, x: Tensor, cache: Any, options: dict[str, Any] | None) -> Tensor:
    """The first decoded step's logits: later ones follow tokens that a rounding can change."""
    from transformers import CompileConfig

    how: dict[str, Any] = {"disable_compile": True}
    if options is not None:
        how = {"compile_config": CompileConfig(mode=None, dynamic=False, options=options)}
    is_renamed = "cache" in inspect.signature(module.forward).parameters  # later in transformers 5
    how["cache" if is_renamed else "past_key_values"] = cache
    first = torch.zeros(1, dtype=torch.long, device=x.device)

    def fix_first_token(tokens: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill(1, first, torch.inf) if tokens.shape == x.shape else scores

    cache.reset()
    result = module.generate(
        x,
        attention_mask=torch.ones_like(x),
        max_new_tokens=NEW_TOKENS,
        eos_token_id=None,
        do_sample=False,
        logits_processor=[fix_first_token],
        output_logits=True,
        return_dict_in_generate=True,
        **how,
    )
    return result.logits[1]


MODELS = {
    model.name: model
    for model in (
        Model("vit", "ViTModel", (64, 3, 224, 224), mask_length=197),
        Model("bert", "BertModel", (32, 512), mask_length=512),
        Model("gpt2", "GPT2LMHeadModel", (8, 1024)),
        Model("gpt2_train", "GPT2LMHeadModel", (8, 1024), "training", _NO_DROPOUT),
        Model(
            "gpt2_train_dynamic",
            "GPT2LMHeadModel",
            (8, 1000),
            "training",
            _NO_DROPOUT,
            first_length=904,  # attention's mask makes another graph unless both are multiples of 8
        ),
        Model("llama_prefill", "LlamaModel", (1, 2048), config=_LLAMA_3_8B),
        Model("llama_decode", "LlamaModel", (1, 16), config=_LLAMA_3_8B),
        Model("llama_generate", "LlamaForCausalLM", (1, 32), "generate", _LLAMA_3_8B),
        Model("llama_1b_prefill", "LlamaModel", (1, 2048), config=_LLAMA_3_2_1B),
        Model("llama_1b_dynamic", "LlamaModel", (1, 2000), config=_LLAMA_3_2_1B, first_length=1200),
        Model("llama_1b_decode", "LlamaModel", (8, 1), config=_LLAMA_3_2_1B),
        Model("llama_1b_train", "LlamaForCausalLM", (2, 1024), "training", _LLAMA_3_2_1B),
        Model("llama_int8", "LlamaModel", (8, 1), config=_LLAMA_3_8B, quantised="int8"),
        Model("llama_int4", "LlamaModel", (8, 1), config=_LLAMA_3_8B, quantised="int4"),
        Model("qwen3_moe_prefill", "Qwen3MoeModel", (1, 4096), config=_QWEN3_30B_A3B),
        Model("qwen3_moe_decode", "Qwen3MoeModel", (16, 1), config=_QWEN3_30B_A3B),
        Model(
            "qwen3_moe_picked",
            "Qwen3MoeModel",
            (8, 1),
            config=_QWEN3_30B_A3B | {"experts_implementation": "batched_mm"},
        ),
        Model("qwen3_moe_train", "Qwen3MoeForCausalLM", (1, 4096), "training", _QWEN3_30B_A3B),
        Model("mixtral_prefill", "MixtralModel", (1, 4096), config={"num_hidden_layers": 2}),
        Model(
            "llama_1b_lora", "LlamaForCausalLM", (2, 1024), "training", _LLAMA_3_2_1B, lora_rank=16
        ),
    )
}
