"""Random pointwise chains after a linear layer, and the measure by which they are judged."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

B, S, N, K = 3, 67, 168, 72

# Each is defined for every finite x, and none magnifies an error without bound.
UNARY = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "erfc": torch.erfc,
    "elu": F.elu,
    "softplus": F.softplus,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "mish": F.mish,
    "neg": torch.neg,
    "abs": torch.abs,
    "square": lambda x: x.clamp(-3, 3) ** 2,
    "cube": lambda x: x.clamp(min=-2).clamp(max=2) ** 3,
    "scale": lambda x: x * 0.3,
    "divide": lambda x: x / 1.7,
    "shift": lambda x: 0.75 - x,
    "softcap": lambda x: 30 * torch.tanh(x / 30),
    "exp": lambda x: torch.exp(-x.abs()),
    "exp2": lambda x: torch.exp2(x.clamp(max=2)),
    "log": lambda x: torch.log(x.abs() + 2),
    "log2": lambda x: torch.log2(x.abs() + 2),
    "sqrt": lambda x: torch.sqrt(x.abs() + 1),
    "rsqrt": lambda x: torch.rsqrt(x.abs() + 1),
    "reciprocal": lambda x: torch.reciprocal(x.abs() + 1),
    "floor": lambda x: x + torch.floor(x) / 256,
    "round": lambda x: x + (x.round() - x.ceil() + x.trunc()) / 256,
    "sign": lambda x: x * torch.sign(x),
    "widen": lambda x: x.to(torch.promote_types(x.dtype, torch.float32)),
    "nan_to_num": lambda x: torch.where(x.isnan() | x.isinf(), 0, x),
}
BINARY = {
    "add": torch.add,
    "sub_twice": lambda x, y: torch.sub(x, y, alpha=2),
    "mul": torch.mul,
    "div": lambda x, y: x / (y.abs() + 1),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "where": lambda x, y: torch.where(x > y, x, (x + y) / 2),
    "mask": lambda x, y: x.masked_fill((x <= 0) & (~(y >= 4) | (y < -4)), 0),
}
SIDES = {
    "scalar": lambda new: new(1),
    "row": lambda new: new(N),
    "column": lambda new: new(B, S, 1),
    "matrix": lambda new: new(B, S, N),
    "position": lambda new: new(S, N),
    "per_sample": lambda new: new(B, 1, N),
    "view": lambda new: new(B, S, 2 * N)[..., N:],
    "every_other": lambda new: new(B, S, 2 * N)[..., ::2],
}


@dataclass(frozen=True)
class Chain:
    dtype: torch.dtype
    has_bias: bool
    links: tuple[tuple[str, str | None], ...]
    """An op and, if it is binary, its second argument: a kind of side input, or ``"start"``."""

    def inputs(self, device):
        generator = torch.Generator().manual_seed(0)

        def new(*shape):
            return torch.randn(shape, generator=generator).to(device, self.dtype)

        sides = [SIDES[side](new) for _, side in self.links if side in SIDES]
        return new(B, S, K), new(N, K) * K**-0.5, new(N), *sides

    def __call__(self, x, weight, bias, *sides):
        y = start = F.linear(x, weight, bias if self.has_bias else None)
        sides = list(sides)
        for op, side in self.links:
            if side is None:
                y = UNARY[op](y)
            else:
                y = BINARY[op](y, start if side == "start" else sides.pop(0))
        return y


def chains():
    unary = st.tuples(st.sampled_from(list(UNARY)), st.none())
    binary = st.tuples(st.sampled_from(list(BINARY)), st.sampled_from([*SIDES, "start"]))
    return st.builds(
        Chain,
        st.sampled_from([torch.bfloat16, torch.float16]),
        st.booleans(),
        st.lists(unary | binary, min_size=1, max_size=5).map(tuple),
    )


def error(actual, exact):
    return float((actual.double() - exact).norm())


def assert_as_exact_as_eager(actual, eager, exact):
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
    assert error(actual, exact) <= 1.5 * error(eager, exact) + 1e-6 * float(exact.norm())


def assert_agrees(actual, function, inputs):
    exact = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    for triple in zip(
        *map(torch.utils._pytree.tree_leaves, (actual, function(*inputs), exact)), strict=True
    ):
        assert_as_exact_as_eager(*triple)
