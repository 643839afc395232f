"""Times AOTInductor's package of a model against ``torch.compile`` of it. Needs a GPU.

Run as ``python -m torch_cutlass_tune.bench.export [mlp | decoder] [static | dynamic]``.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.arms import exported
from ..profiler.graph_timer import GraphTimer
from .models import MODELS
from .runner import ROUNDS, bind, options_of, relative_error
from .sweep import the_gpu

NAMES, SHAPES = ("mlp", "decoder"), ("static", "dynamic")
_BATCH, _LENGTH, _WIDTH, _LAUNCHES = 8, 128, 2048, 10


@dataclass(frozen=True)
class Row:
    compiled_us: float
    exported_us: float
    error: float
    """Of the package, against eager."""


class _Decoder(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        model = MODELS["llama_1b_prefill"]
        self.model, _ = replace(model, config=model.config | {"num_hidden_layers": 1}).build(device)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(inputs_embeds=x)[0]


def model_of(name: str, device: torch.device) -> nn.Module:
    if name == "decoder":
        return _Decoder(device)
    layers = nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
    return nn.Sequential(*layers).to(device, torch.bfloat16)


@torch.no_grad()
def compare(model: nn.Module, x: Tensor, *, is_dynamic: bool) -> Row:
    """A dynamic batch is compiled at half the size at which it is timed."""
    torch.compiler.reset()
    options, first = options_of("ours", None, gemm_only=True), x.clone()
    if is_dynamic:
        torch._dynamo.mark_dynamic(first := x[: len(x) // 2].clone(), 0)
    compiled = torch.compile(model, options=options)
    compiled(first)
    shapes = [{0: torch.export.Dim.DYNAMIC} if is_dynamic else None]
    program = torch.export.export(model, (first.clone(),), dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as directory:
        package: Any = exported(program, f"{directory}/model.pt2", options)

    expected = model(x).float()
    error = relative_error(package(x).float(), expected)
    compiled(x)
    timer = GraphTimer([[x]], _LAUNCHES, x.device)
    arms = enumerate((compiled, package))
    samples = {arm: timer.prepare(functools.partial(bind, f), spaced=False) for arm, f in arms}
    times = timer.compare(samples, ROUNDS)
    return Row(times[0], times[1], error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=NAMES)
    parser.add_argument("shapes", nargs="?", choices=SHAPES)
    given, device = parser.parse_args(), torch.device("cuda", 0)
    names = [name for name in NAMES if given.model in (None, name)]
    kinds = [kind for kind in SHAPES if given.shapes in (None, kind)]

    print(f"{the_gpu().name}\nmodel | shapes | compiled us | exported us | error")
    x = torch.randn(_BATCH, _LENGTH, _WIDTH, dtype=torch.bfloat16, device=device)
    for name, kind in itertools.product(names, kinds):
        row = compare(model_of(name, device), x, is_dynamic=kind == "dynamic")
        times = (f"{time:.1f}" for time in (row.compiled_us, row.exported_us))
        print(name, kind, *times, f"{row.error:.1e}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
