"""Random graphs of several GEMMs, with shared values, views, copies and mutations between them."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

SIZE, HALF = 64, 32


@torch.library.custom_op("cutlass_tune_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


def accumulated(total, x):
    accumulate(total, x)
    return total


def by_halves(y):
    value, gate = y.chunk(2, dim=-1)
    return value * gate.sigmoid()


GEMMS = {
    "mm": lambda a, b, w, v: a @ w,
    "linear": lambda a, b, w, v: F.linear(a, v, w[0]),
    "addmm": lambda a, b, w, v: torch.addmm(b, a, w),
    "bmm": lambda a, b, w, v: (a.reshape(2, HALF, SIZE) @ w.expand(2, -1, -1)).flatten(0, 1),
    "no weight": lambda a, b, w, v: a @ b.tanh() / 8,
    "pair": lambda a, b, w, v: (a @ w).tanh() * (a @ v),
    "pair of copies": lambda a, b, w, v: (a.relu() @ w).sigmoid() * (a.relu() @ v),
    "no pair": lambda a, b, w, v: (a @ w) * (b @ v).sigmoid(),
    "sum": lambda a, b, w, v: a @ w + b @ v,
    "stacked": lambda a, b, w, v: by_halves(a @ torch.cat([w, v], dim=1)),
    "two parts": lambda a, b, w, v: torch.cat([a[:HALF] @ w, b[HALF:] @ v]),
}
OTHERS = {
    "add": lambda a, b, w, v: a + b,
    "gate": lambda a, b, w, v: a.tanh() * b,
    "silu": lambda a, b, w, v: F.silu(a),
    "column": lambda a, b, w, v: a * w[:, :1] * 8,
    "unknown": lambda a, b, w, v: a.sin(),
    "transpose": lambda a, b, w, v: a.T,
    "copy": lambda a, b, w, v: a.T.contiguous(),
    "cat": lambda a, b, w, v: torch.cat([a[:HALF], b[HALF:]]),
    "norm": lambda a, b, w, v: F.layer_norm(a, (SIZE,)),
    "broadcast": lambda a, b, w, v: (a.reshape(2, HALF, SIZE) + b[:HALF]).flatten(0, 1),
    "scatter": lambda a, b, w, v: a.index_put((torch.arange(2, device=a.device) * 3,), b[:2]),
}
MUTATIONS = {
    "mutated": lambda a, b, w, v: accumulated(a.clone(), b),
    "mutated constant": lambda a, b, w, v: accumulated(torch.ones_like(a), b),
}
OPS = GEMMS | OTHERS | MUTATIONS


@dataclass(frozen=True)
class Graph:
    steps: tuple[tuple[str, int, int], ...]
    """An op and the places of two earlier values."""
    outputs: tuple[int, ...]

    @classmethod
    def random(cls, seed, *, differentiable=False):
        draw = random.Random(seed)
        names = [*GEMMS, *OTHERS, *(() if differentiable else MUTATIONS)]
        steps = [("mm", 0, 1), ("gate", 2, 1)]
        for count in range(4, draw.randint(8, 12)):
            steps.append((draw.choice(names), count - draw.randint(1, 2), draw.randrange(count)))
        last = len(steps) + 1
        steps += [("linear", last, 0), ("silu", last + 1, 0)]  # so that there is something to fuse
        outputs = {3, last - 1, last, last + 2, draw.randint(2, last)}
        return cls(tuple(steps), tuple(sorted(outputs)))

    def inputs(self, device):
        values = torch.randn(4, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
        values[2:] *= SIZE**-0.5
        return [value.to(device, torch.bfloat16) for value in values]

    def __call__(self, x, y, w, v):
        values = [x, y]
        for op, a, b in self.steps:
            values.append(OPS[op](values[a], values[b], w, v))
        return [values[place] for place in self.outputs]


def with_gradients(function):
    def call(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        seeds = [inputs[1]] * len(outputs)
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
        return [x.detach() for x in (*outputs, *gradients)]

    return call
