"""The benchmark's cases: the rows of configs/workloads.csv, and what each op computes."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.presets import CONFIGS
from ..runtime.widen import unpacked

Random = Callable[..., Tensor]
"""Makes a random float32 tensor of the given sizes."""

GROUPED = "grouped"
"""The op whose ``b`` counts experts, and whose ``m`` counts the rows of them all."""


@dataclass(frozen=True)
class Case:
    group: str
    op: str
    b: int
    m: int
    n: int
    k: int

    @property
    def shape(self) -> str:
        return f"{f'{self.b}x' if self.b > 1 else ''}{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        batch = 1 if self.op == GROUPED else self.b
        return 2 * OPS[self.op].gemms * batch * self.m * self.n * self.k


@dataclass(frozen=True)
class Op:
    function: Callable[..., Tensor]
    inputs: Callable[[Case, Random], tuple[Tensor, ...]]
    gemms: int = 1
    in_float64: Callable[..., Tensor] | None = None
    """The reference, where ``function`` does not take float64."""
    weight: Callable[..., Tensor] | None = None
    """For a linear layer with a quantised weight: its values, from all inputs but the first."""
    multiples: tuple[int, int] = (1, 1)
    """That N and K must be."""

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
        if self.weight:
            return F.linear(inputs[0].double(), self.weight(*inputs[1:]))
        return (self.in_float64 or self.function)(*(tensor.double() for tensor in inputs))


def sizes_in(text: str) -> tuple[int, int, int]:
    """M, N and K, as they are typed on a command line."""
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", text)
    if len(parts) != 3 or not all(re.fullmatch(r"\s*0*[1-9][0-9]{0,17}\s*", p) for p in parts):
        raise ValueError(
            f"must be MxNxK with three positive sizes, such as 512x4096x1024; got {text!r}"
        )
    m, n, k = map(int, parts)
    return m, n, k


def load_cases() -> list[Case]:
    with (CONFIGS / "workloads.csv").open(newline="", encoding="utf-8") as file:
        return [
            Case(row["class"], row["op"], *(int(row[size]) for size in "bmnk"))
            for row in csv.DictReader(file)
        ]


def _bf16(
    sizes: Callable[[Case], list[tuple[int, ...]]],
) -> Callable[[Case, Random], tuple[Tensor, ...]]:
    return lambda case, random: tuple(
        (random(*size) * case.k**-0.25).bfloat16() for size in sizes(case)
    )


def _fp8_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    x, w = (random(rows, c.k).to(torch.float8_e4m3fn) for rows in (c.m, c.n))
    return x, w, random(c.m, 1).abs() + 0.5, (random(1, c.n).abs() + 0.5) * c.k**-0.5


def _int8_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    return tuple((random(rows, c.k) * 32).clamp(-127, 127).to(torch.int8) for rows in (c.m, c.n))


def _block_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    x, w = (random(rows, c.k).to(torch.float8_e4m3fn) for rows in (c.m, c.n))
    of_x, of_w = (
        random(*size).abs() + 0.5 for size in ((c.k // 128, c.m), (c.n // 128, c.k // 128))
    )
    return x, w, of_x.T, of_w * c.k**-0.5


def _block_product(x: Tensor, w: Tensor, of_x: Tensor, of_w: Tensor) -> Tensor:
    of_x, of_w = (scales.repeat_interleave(128, 1) for scales in (of_x, of_w))
    return F.linear(x * of_x, w * of_w.repeat_interleave(128, 0))


def _byte_weight_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    """With a scale for each output column, in the dtype that torchao gives it."""
    codes, scales = (random(c.n, c.k) * 32).clamp(-127, 127), random(c.n, 1).abs() + 0.5
    x, scales = random(c.m, c.k).bfloat16(), scales * c.k**-0.5 / 32
    if c.op == "w_int8":
        return x, codes.to(torch.int8), scales.bfloat16()
    return x, codes.to(torch.float8_e4m3fn), scales


def _int4_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    """With torchao's defaults: groups of 128, and 8 inner tiles of K."""
    pairs = (random(c.n, c.k // 2) * 2**16).int().to(torch.uint8)
    scales_and_offsets = random(c.k // 128, c.n, 2) * c.k**-0.5 / 4
    words = pairs.view(torch.int32).view(c.n // 8, c.k // 128, 32, 4)
    return random(c.m, c.k).bfloat16(), words, scales_and_offsets.bfloat16()


def _byte_values(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.double() * scales.double()


def _int4_values(words: Tensor, scales_and_offsets: Tensor) -> Tensor:
    scales, offsets = scales_and_offsets.double().repeat_interleave(128, 0).unbind(-1)
    return ((unpacked(words.flatten(1), words.shape[-1]) - 8) * scales + offsets).T


def _grouped_inputs(c: Case, random: Random) -> tuple[Tensor, ...]:
    """Each row goes to its best expert, and some experts are favoured."""
    x, weights = _bf16(lambda c: [(c.m, c.k), (c.b, c.n, c.k)])(c, random)
    chosen = (random(c.m, c.b) + random(c.b) / 5).argmax(1, keepdim=True)
    return x, weights, (chosen <= torch.arange(c.b, device=x.device)).sum(0, dtype=torch.int32)


def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    parts = x.tensor_split(ends[:-1].long().tolist())
    return torch.cat([F.linear(*pair) for pair in zip(parts, weights, strict=True)])


def _mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


_WITH_BIAS = _bf16(lambda c: [(c.m, c.k), (c.n, c.k), (c.n,)])

OPS = {
    "linear": Op(lambda x, w: F.linear(x, w), _bf16(lambda c: [(c.m, c.k), (c.n, c.k)])),
    "bias_gelu": Op(lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"), _WITH_BIAS),
    "bias_gelu_erf": Op(lambda x, w, b: F.gelu(F.linear(x, w, b)), _WITH_BIAS),
    "bias_residual": Op(
        lambda x, w, b, residual: F.linear(x, w, b) + residual,
        _bf16(lambda c: [(c.m, c.k), (c.n, c.k), (c.n,), (c.m, c.n)]),
    ),
    "swiglu": Op(
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        _bf16(lambda c: [(c.m, c.k), (c.n, c.k), (c.n, c.k)]),
        gemms=2,
    ),
    "dgrad": Op(lambda dy, w: dy @ w, _bf16(lambda c: [(c.m, c.k), (c.k, c.n)])),
    "wgrad": Op(lambda dy, x: dy.T @ x, _bf16(lambda c: [(c.k, c.m), (c.k, c.n)])),
    "bmm": Op(lambda a, b: torch.bmm(a, b), _bf16(lambda c: [(c.b, c.m, c.k), (c.b, c.k, c.n)])),
    "fp8_rowwise": Op(
        lambda x, w, sx, sw: torch._scaled_mm(x, w.T, sx, sw, out_dtype=torch.bfloat16),
        _fp8_inputs,
        in_float64=lambda x, w, sx, sw: x @ w.T * sx * sw,
    ),
    "int8": Op(lambda x, w: torch._int_mm(x, w.T), _int8_inputs, in_float64=lambda x, w: x @ w.T),
    GROUPED: Op(
        lambda x, w, ends: torch._grouped_mm(x, w.mT, ends),
        _grouped_inputs,
        in_float64=_grouped_product,
        multiples=(8, 8),
    ),
    "fp8_block": Op(
        lambda x, w, sx, sw: torch._scaled_mm(x, w.T, sx, sw.T, out_dtype=torch.bfloat16),
        _block_inputs,
        in_float64=_block_product,
        multiples=(128, 128),
    ),
    # These three are written as torchao writes them.
    "w_int8": Op(
        lambda x, w, s: torch.mm(x, w.T.to(x.dtype)) * s.flatten(),
        _byte_weight_inputs,
        weight=_byte_values,
    ),
    "w_fp8": Op(
        lambda x, w, s: F.linear(x, (w.float() * s).to(x.dtype)),
        _byte_weight_inputs,
        weight=_byte_values,
    ),
    "w_int4": Op(
        lambda x, w, s: torch._weight_int4pack_mm(x, w, 128, s),
        _int4_inputs,
        weight=_int4_values,
        multiples=(8, 128),
    ),
    # The demo's transformer block: m tokens of width k, and a hidden width of n.
    "mlp": Op(_mlp, _bf16(lambda c: [(c.m, c.k), (c.n, c.k), (c.n,), (c.k, c.n), (c.k,)]), gemms=2),
}
