"""Work across heads in each form: its problems, its tensors, and its results in float64."""

from dataclasses import dataclass, replace

import torch

from torch_cutlass_tune.core.epilogue import Epilogue, Heads, Input, Output
from torch_cutlass_tune.core.problem import Problem

LENGTH = 37
"""The rows of the cosines and sines, where M is a multiple of it."""


@dataclass(frozen=True)
class Form:
    size: int
    rotates: bool = True
    has_norm: bool = False
    bias: str = ""
    copies: int = 1
    table: str = "float32"
    table_width: float = 1
    """Of a head."""
    weight: str = "bfloat16"

    def problem(self, m, heads, k):
        n, steps, sides, widths = heads * self.size, ["product 0"], [], []

        def add(op, *args):
            steps.append(" ".join(map(str, (op, *args))))
            return len(steps) - 1

        def side(dtype, row, period, width):
            sides.append(Input(dtype, (0, row, 1), period))
            widths.append(width)
            return add("side", len(sides) - 1)

        x = add("add", 0, side("bfloat16", n * (self.bias == "matrix"), m, 0)) if self.bias else 0
        outputs = [Output("float32", (x,))] * self.has_norm
        if self.has_norm:
            total = add("add", add("head_sum", add("mul", x, x)), add("constant", 1.0))
            x = add("mul", add("mul", x, add("rsqrt", total)), side("bfloat16", 0, m, self.size))
        if self.rotates:
            width, period = int(self.size * self.table_width), m if m % LENGTH else LENGTH
            cos, sin = (side(self.table, width, period, width) for _ in range(2))
            turned = add("halves", add("neg", partner := add("partner", x)), partner)
            x = add("add", add("mul", x, cos), add("mul", turned, sin))
        outputs.append(Output("bfloat16", (x,)))
        heads = Heads(self.size, (*widths,), self.copies)
        return replace(
            Problem.linear(m, n, k),
            epilogue=Epilogue((*steps,), (*sides,), (*outputs,), heads=heads),
            b_dtype=None if self.weight == "bfloat16" else self.weight,
        )

    def results(self, a, b, *sides):
        sides = iter(side.double() for side in sides)
        x = a.double() @ b.double() + (next(sides)[0] if self.bias else 0)
        found, x = [x] * self.has_norm, x.view(len(x), -1, self.size)
        if self.has_norm:
            x = x / (x.square().sum(-1, keepdim=True) + 1).sqrt() * next(sides)[0, 0]
        if self.rotates:
            cos, sin = (y.flatten(0, 1).repeat(1, self.size // y.shape[-1])[:, None] for y in sides)
            left, right = x.chunk(2, -1)
            x = x * cos + torch.cat([-right, left], -1) * sin
        return [*found, x.repeat_interleave(self.copies, 1).flatten(1)]


def problem_of(forms, m, heads, k):
    first, *others = (form.problem(m, own, k) for form, own in zip(forms, heads, strict=False))
    return replace(first, joined=tuple(others))


def tensors_of(forms, problem, device):
    """Its inputs, whose products are exact, and its results."""

    def new(x):
        size = 1 + sum((a - 1) * b for a, b in zip(x.shape, x.strides, strict=True))
        memory = torch.randint(-8, 9, (size,), device=device) / (8 if x.role == "side" else 1)
        whole = memory.to(getattr(torch, x.dtype)).as_strided(x.shape, x.strides)
        return whole if x.role == "side" else whole[0]

    a, inputs, results = new(problem.inputs()[0]), [], []
    for form, part in zip(forms, problem.parts, strict=True):
        own = [a, *map(new, part.inputs()[1:])]
        inputs, results = [*inputs, *own], [*results, *form.results(*own)]
    return inputs, results


def assert_near(outputs, exact):
    for actual, expected in zip(outputs, exact, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=2**-7, atol=1e-5)


FORMS = {
    "rotation with a bias": [Form(64, bias="row", table="bfloat16")],
    "half tables and a matrix": [Form(32, bias="matrix", copies=3, table_width=0.5)],
    "Q, K and V": [Form(64), Form(64, copies=4), Form(64, rotates=False, copies=4)],
    "with norms": [
        Form(128, has_norm=True),
        Form(128, has_norm=True, copies=2),
        Form(128, rotates=False, bias="row"),
    ],
    "int8": [Form(128, weight="int8", bias="row"), Form(32, has_norm=True, weight="int8")],
}
