"""Statistics of rows in each form: their problems, their tensors, and their results in float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from torch_cutlass_tune.core.epilogue import Epilogue, Input, Output
from torch_cutlass_tune.core.problem import Operand, Problem


@dataclass(frozen=True)
class Form:
    steps: str
    outputs: dict[int, str]
    results: Callable[..., list[torch.Tensor]]
    """From each product and each side input."""
    sides: tuple[str, ...] = ()
    is_gated: bool = False
    weight: str | None = None

    def problem(self, m, n, k, batch=1):
        strides = {"matrix": (m * n, n, 1), "row": (0, 0, 1)}
        sides = tuple(Input("bfloat16", strides[kind], m) for kind in self.sides)
        outputs = tuple(Output(dtype, (step,)) for step, dtype in self.outputs.items())
        second = Input("bfloat16", (0, 1, k), k) if self.is_gated else None
        epilogue = Epilogue((*self.steps.split("; "),), sides, outputs, second)
        problem = replace(Problem.linear(m, n, k), epilogue=epilogue, b_dtype=self.weight)
        if batch == 1:
            return problem
        return replace(problem, op="bmm", batch=batch, a=Operand((m * k, k, 1)))

    def tensors(self, problem, device):
        """Its inputs, whose products are exact, and its results."""

        def new(x):
            size = 1 + sum((a - 1) * b for a, b in zip(x.shape, x.strides, strict=True))
            memory = torch.randint(-8, 9, (size,), device=device) / (
                1 if x.role == "weight" else 64
            )
            return memory.to(getattr(torch, x.dtype)).as_strided(x.shape, x.strides)

        inputs = list(map(new, problem.inputs()))
        return inputs, self.exact(problem, inputs)

    def exact(self, problem, inputs):
        a, *others = (x.double() for x in inputs)
        products = [a @ b for b in others[: problem.products]]
        return self.results(*products, *others[problem.products :])


def before_a_norm(product, residual, gain):
    total = product + residual
    return [(total.square().sum(-1) + 1).rsqrt(), total, total * gain]


def for_a_softmax(logits):
    return [logits.amax(-1), (logits - logits.amax(-1, keepdim=True)).exp().sum(-1).log(), logits]


NORM = Form(
    "product 0; side 0; add 0 1; mul 2 2; row_sum 3; constant 1.0; add 4 5; rsqrt 6; "
    "side 1; mul 2 8",
    {7: "float32", 2: "bfloat16", 9: "bfloat16"},
    before_a_norm,
    ("matrix", "row"),
)
SOFTMAX = Form(
    "product 0; row_max 0; row_sum_exp 0; log 2",
    {1: "float32", 3: "float32", 0: "bfloat16"},
    for_a_softmax,
)
FORMS = {
    "before a norm": NORM,
    "before a norm, by int8": replace(NORM, weight="int8"),
    "for a softmax": SOFTMAX,
    "a gate's maximum": Form(
        "product 0; product 1; mul 0 1; abs 2; row_max 3",
        {4: "bfloat16", 2: "bfloat16"},
        lambda x, y: [(x * y).abs().amax(-1), x * y],
        is_gated=True,
    ),
    "nothing else": Form(
        "product 0; row_sum 0; constant 100.0; sub 0 2; row_max 3",
        {1: "float32", 4: "float32"},
        lambda x: [x.sum(-1), x.amax(-1) - 100],
    ),
    "nothing else, from a matrix": Form(
        "product 0; side 0; sub 0 1; mul 2 2; row_sum 3",
        {4: "float32"},
        lambda x, target: [(x - target).square().sum(-1)],
        ("matrix",),
    ),
}


def assert_near(outputs, exact):
    for actual, expected in zip(outputs, exact, strict=True):
        rtol = 2e-5 if actual.dtype == torch.float32 else 2**-7
        torch.testing.assert_close(
            actual.double().flatten(), expected.flatten(), rtol=rtol, atol=1e-5, equal_nan=True
        )
