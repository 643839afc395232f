"""Joined and summed GEMMs in each form: their problems, their tensors, and their exact results."""

from dataclasses import dataclass, replace

import torch

from torch_cutlass_tune.core.epilogue import Epilogue, Input, Output
from torch_cutlass_tune.core.problem import Operand, Problem
from torch_cutlass_tune.core.sums import Sum, Term


@dataclass(frozen=True)
class Form:
    """With a pair, the result is the difference of its products. Each side input is added."""

    parts: int = 1
    depths: tuple[int, ...] = ()
    scaled: int = 0
    layout: str = "tn"
    products: int = 1
    sides: tuple[str, ...] = ()
    weight: str = "bfloat16"

    def problem(self, m, widths, k):
        first, *others = (self._part(m, n, k) for n in widths[: self.parts])
        return replace(first, joined=tuple(others))

    def _part(self, m, n, k):
        def strides(depth):
            a, b = self.layout
            return (depth, 1) if a == "t" else (1, m + -m % 8), (n, 1) if b == "t" else (1, depth)

        steps = ["product 0", *["product 1", "sub 0 1"] * (self.products - 1)]
        for place in range(len(self.sides)):
            steps += [f"side {place}", f"add {len(steps) - 1} {len(steps)}"]
        sides = tuple(Input("bfloat16", (0, n * (x == "matrix"), 1), m) for x in self.sides)
        a, b = (Operand((0, *own)) for own in strides(k))
        second = Input(self.weight, b.strides, k) if self.products == 2 else None
        epilogue = Epilogue((*steps,), sides, (Output("float32", (len(steps) - 1,)),), second)
        terms = (Term(x, *strides(x), i % self.products) for i, x in enumerate(self.depths))
        return Problem(
            *("mm", "bfloat16", 1, m, n, k, a, b),
            epilogue=epilogue,
            b_dtype=None if self.weight == "bfloat16" else self.weight,
            sum=Sum((*terms,), self.scaled, -0.75) if self.depths else None,
        )

    def tensors(self, problem, device):
        """Its inputs, of small integers whose sums are exact, and its results."""

        def new(x):
            size = 1 + sum((a - 1) * b for a, b in zip(x.shape, x.strides, strict=True))
            memory = torch.randint(-2, 3, (size,), device=device).to(getattr(torch, x.dtype))
            return memory.as_strided(x.shape[1:], x.strides[1:])

        a, inputs, results = new(problem.inputs()[0]), [], []
        for part in problem.parts:
            own = [a, *map(new, part.inputs()[1:])]
            wide, signs = iter(x.double() for x in own[1:]), (1, -1)[: self.products]
            exact = sum(sign * a.double() @ next(wide) for sign in signs)
            for place, term in enumerate(part.terms):
                factor = signs[term.product] * (-0.75 if place < self.scaled else 1)
                exact += factor * next(wide) @ next(wide)
            inputs, results = [*inputs, *own], [*results, (exact + sum(wide)).float()]
        return inputs, results


FORMS = {
    "joined": Form(3),
    "joined with sides": Form(2, layout="tt", sides=("row", "matrix")),
    "joined int8": Form(3, weight="int8", sides=("row",)),
    "adapter": Form(depths=(16,), scaled=1, sides=("matrix",)),
    "joined adapters": Form(3, (8,), 1),
    "gated adapters": Form(depths=(16, 24, 8), scaled=2, products=2),
    "gradient": Form(depths=(16, 200, 16, 64, 8), layout="tt"),
    "long and scaled": Form(depths=(1096, 72), scaled=1, layout="nt"),
}
