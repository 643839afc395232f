"""GEMMs of experts in each form: their problems, their tensors, and their results in float64."""

import itertools
from dataclasses import dataclass

import torch

from torch_cutlass_tune.core.epilogue import Epilogue, Input, Output
from torch_cutlass_tune.core.experts import Experts
from torch_cutlass_tune.core.problem import Operand, Problem

SOURCES, TABLE_ROWS = 50, 7


@dataclass(frozen=True)
class Form:
    """With a pair, the result is the difference of its products. Each side input is added."""

    routing: str = "rows"
    dtype: str = "bfloat16"
    is_k_major: bool = True
    pair: str = ""
    gathers: bool = False
    scatters: bool = False
    sides: tuple[str, ...] = ()
    out: str = "bfloat16"

    def problem(self, count, total, n, size):
        """``size`` is K, or for groups of K it is M. Picked weights each take two rows."""
        width = 2 * n if self.pair else n
        if self.routing == "depth":
            shape, a, b = (count, size, n, total), (0, 1, size), (0, n, 1)
        else:
            is_picked = self.routing == "picked"
            shape = (total, 2, n, size) if is_picked else (1, total, n, size)
            a = (2 * size * is_picked, size, 1)
            b = (width * size, *((1, size) if self.is_k_major else (width, 1)))
        m, steps = shape[1], ["product 0", *["product 1", "sub 0 1"] * bool(self.pair)]
        layouts = {
            "matrix": ((m * n * (shape[0] > 1), n, 1), m),
            "strided": ((2 * m * n * (shape[0] > 1), 2 * n, 2), m),
            **dict.fromkeys(("column", "mask"), ((m * (shape[0] > 1), 1, 0), m)),
            "expert": ((n, 0, 1), m),
            "table": ((0, n, 1), TABLE_ROWS),
        }
        for place in range(len(self.sides)):
            steps += [f"side {place}", f"add {len(steps) - 1} {len(steps)}"]
        sides = tuple(
            Input("bool" if kind == "mask" else "bfloat16", *layouts[kind]) for kind in self.sides
        )
        second = Input(self.dtype, b, shape[3], n * b[2] * (self.pair == "halves"))
        outputs = (Output(self.out, (len(steps) - 1,)),)
        epilogue = Epilogue((*steps,), sides, outputs, second if self.pair else None)
        per_expert, tables = (
            tuple(place for place, own in enumerate(self.sides) if own == kind)
            for kind in ("expert", "table")
        )
        flags = (SOURCES * self.gathers, self.scatters, self.pair == "alternating")
        experts = Experts(count, self.routing, *flags, per_expert, tables)
        op = "bmm" if self.routing == "picked" else "grouped_mm"
        return Problem(
            op, self.dtype, *shape, Operand(a), Operand(b), epilogue=epilogue, experts=experts
        )

    def tensors(self, problem, sizes, device):
        """Its inputs and result, for groups of these sizes. What no group has is NaN."""

        def new(*shape, dtype=torch.bfloat16):  # small integers, whose sums are exact
            return torch.randint(-1, 2, shape, device=device).to(dtype)

        batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
        count, dtype, width = len(sizes), getattr(torch, self.dtype), n * problem.products
        ends = [*itertools.accumulate(sizes)]
        spans = [*itertools.starmap(slice, itertools.pairwise([0, *ends]))]
        routes = torch.tensor(ends, dtype=torch.int32, device=device)
        owner = torch.full((batch * m,), count - 1, device=device)
        indices = []
        if self.routing == "depth":
            a, b = new(k, m).T, new(k, n)
            exact = torch.stack([a[:, x].double() @ b[x].double() for x in spans])
            a[:, ends[-1] :], b[ends[-1] :] = torch.nan, torch.nan
        else:
            b = new(count, width, k, dtype=dtype).mT if self.is_k_major else new(count, k, width)
        if self.routing == "picked":
            a = new(batch, m, k)
            routes = torch.randint(count, (batch,), dtype=torch.int32, device=device)
            exact = a.double() @ b.double()[routes]
        elif self.routing == "rows":
            a = new(SOURCES if self.gathers else m, k)
            rows = a.double()
            if self.gathers:
                indices.append(torch.randint(-1, SOURCES, (m,), dtype=torch.int32, device=device))
                rows = torch.cat([rows, 0 * rows[:1]])[indices[0]]
            else:
                a[ends[-1] :] = torch.nan
            a, exact = a.to(dtype), rows.new_zeros(m, width)
            for expert, span in enumerate(spans):
                exact[span], owner[span] = rows[span] @ b[expert].double(), expert
        if self.pair == "halves":
            exact = exact[..., :n] - exact[..., n:]
        elif self.pair:
            exact = exact[..., ::2] - exact[..., 1::2]

        lookup = (owner % TABLE_ROWS).int()
        lookup[::37] = 3
        indices += [lookup] * ("table" in self.sides)
        sides = []
        for kind in self.sides:
            shape = {"column": (batch * m, 1), "expert": (count, n), "table": (TABLE_ROWS, n)}
            side = new(batch * m, 2 * n)[:, ::2] if kind == "strided" else None
            side = new(batch * m, 1) > 0 if kind == "mask" else side
            sides.append(new(*shape.get(kind, (batch * m, n))) if side is None else side)
            taken = {"expert": owner, "table": lookup}.get(kind, slice(None))
            exact = exact + sides[-1][taken].unflatten(0, exact.shape[:-1])
        if self.scatters:
            indices.append(torch.randperm(m, device=device))
            exact = exact[indices[-1].argsort()]
        return [a, *[b] * problem.products, routes, *indices, *sides], exact


FORMS = {
    "rows": Form(),
    "rows by columns": Form(is_k_major=False, sides=("matrix", "column")),
    "depth": Form("depth"),
    "depth with a side": Form("depth", sides=("matrix",), out="float32"),
    "gathered halves": Form(pair="halves", gathers=True, sides=("column",)),
    "gathered, alternating": Form("rows", "bfloat16", False, "alternating", True, sides=("table",)),
    "two tables": Form(pair="alternating", sides=("mask", "table", "mask", "table")),
    "alternating rows": Form(pair="alternating", sides=("strided",)),
    "scattered": Form(scatters=True, sides=("column",)),
    "scattered floats": Form(scatters=True, sides=("table", "matrix"), out="float32"),
    "fp8": Form(dtype="float8_e4m3fn", sides=("column", "expert")),
    "gathered fp8": Form(dtype="float8_e4m3fn", pair="halves", gathers=True, sides=("expert",)),
    "picked": Form("picked"),
    "picked halves": Form("picked", pair="halves", sides=("column",)),
    "picked, alternating": Form("picked", "bfloat16", False, "alternating", sides=("table",)),
}
