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

Random = Callable[..., Tensor]
"""Makes a random float32 tensor of the given sizes."""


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
        return 2 * OPS[self.op].gemms * self.b * self.m * self.n * self.k


@dataclass(frozen=True)
class Op:
    function: Callable[..., Tensor]
    inputs: Callable[[Case, Random], tuple[Tensor, ...]]
    gemms: int = 1
    in_float64: Callable[..., Tensor] | None = None
    """The reference, where ``function`` does not take float64."""

    def reference(self, inputs: tuple[Tensor, ...]) -> Tensor:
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
    # The demo's transformer block: m tokens of width k, and a hidden width of n.
    "mlp": Op(_mlp, _bf16(lambda c: [(c.m, c.k), (c.n, c.k), (c.n,), (c.k, c.n), (c.k,)]), gemms=2),
}
