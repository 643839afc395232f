"""A problem in torch's own ops: the reference for its kernels, and their fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ..core.epilogue import FLOAT8, HEAD_OPS, ROUNDINGS, ROW_OPS, SOURCES, Epilogue, Step
from ..core.problem import Problem
from . import routed
from .routed import Block
from .widen import block_scaled, widened


def inputs_of_block(
    problem: Problem, tensors: Sequence[torch.Tensor], block: Block
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Of one part: the products, in float32 or int32, and the side inputs."""
    views = _views(problem, tensors)
    indices = {role: views[place].flatten() for role, place in problem.indices.items()}
    batches, rows, cols = block
    numbers = torch.arange(problem.batch * problem.m, device=views[0].device)
    numbers = numbers.view(problem.batch, problem.m)[batches, rows]

    def side(place: int, x: torch.Tensor) -> torch.Tensor:
        if problem.experts and place in problem.experts.tables:
            return x[0, indices["lookup"][numbers], cols]
        if problem.experts and place in problem.experts.per_expert:
            owners = routed.owners(indices["routes"], problem.m).clamp_max(len(x) - 1)
            return x[owners[numbers], 0, cols]
        if problem.heads and (width := problem.heads.widths[place]):  # blocks hold whole heads
            lines = x[numbers // x.shape[1], numbers % x.shape[1]]
            return lines.repeat(1, 1, len(range(problem.n)[cols]) // width)
        return x[numbers // x.shape[1], numbers % x.shape[1], cols]

    if problem.experts:
        a, weights = views[0], views[1 : 1 + problem.products]
        if problem.alternates:
            weights = [x[..., place::2] for place, x in enumerate(weights)]
        products = [
            routed.product(problem, a, b[..., cols], indices, block, _multiply) for b in weights
        ]
    else:
        products = _products(problem, views, block)
    return products, [side(*pair) for pair in enumerate(views[problem.first_side :])]


def destinations(
    problem: Problem, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], block: Block
) -> Iterator[tuple[torch.Tensor, tuple[slice, slice | torch.Tensor, slice]]]:
    """For each of ``results``: its batch of matrices, and where a block's results lie."""
    rows: slice | torch.Tensor = block[1]
    if (place := problem.indices.get("scatter")) is not None:
        rows = _views(problem, tensors)[place].flatten()[rows]
    start, stop, _ = block[2].indices(problem.n)
    for output, copies in zip(outputs, problem.full_epilogue.copies, strict=True):
        for store in output.view(problem.batch, problem.m, -1).split(problem.n * copies, dim=2):
            yield store, (block[0], rows, slice(start * copies, stop * copies))


def _views(problem: Problem, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        tensor.as_strided(x.shape, x.strides, tensor.storage_offset() + x.offset)
        for tensor, x in zip(tensors, problem.inputs(), strict=True)
    ]


def _products(problem: Problem, views: list[torch.Tensor], block: Block) -> list[torch.Tensor]:
    (batches, rows, cols), count = block, problem.products
    a, *others = views[: problem.first_term]
    groups, left = others[count:], a[batches, rows]
    if problem.groups and problem.groups.of_a:
        left = block_scaled(a, groups.pop(0), problem.groups.height, rows)
    is_narrow = problem.is_quantised or problem.groups
    weights = (
        widened(problem, b, groups[i::count], cols) if is_narrow else b[:, :, cols]
        for i, b in enumerate(others[:count])
    )
    products = [_multiply(left, b[batches]) for b in weights]
    if total := problem.sum:
        for place, term in enumerate(total.terms):
            a, b = views[problem.first_term + 2 * place :][:2]
            scale = total.scale if place < total.scaled else 1
            products[term.product] += scale * _multiply(a[:, rows], b[:, :, cols])
    return products


def results(
    epilogue: Epilogue,
    products: Sequence[torch.Tensor],
    sides: Sequence[torch.Tensor],
    disturb: Callable[[int, Step, torch.Tensor], torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """The values of its ``row_stores`` and ``stores``, in float32 or int32.

    ``disturb`` may change what each step gives, and what a statistic takes.
    """
    steps = epilogue.parsed
    stored = [step for _, step in (*epilogue.row_stores, *epilogue.stores)]
    last_use = {arg: place for place, step in enumerate(steps) for arg in step.args}
    values: dict[int, torch.Tensor] = {}
    for place, step in enumerate(steps):
        if step.op == "constant":
            value = torch.full((), step.number, device=products[0].device, dtype=torch.float64)
        elif step.op in SOURCES:
            value = (products if step.op == "product" else sides)[int(step.number)]
        elif epilogue.heads and step.op in HEAD_OPS:
            arguments = (values[arg].expand_as(products[0]) for arg in step.args)
            value = _across_heads(step.op, epilogue.heads.size, *arguments)
        elif step.op in ROW_OPS:
            value = values[step.args[0]].expand_as(products[0])
            value = _of_rows(step.op, disturb(place, Step("summand"), value) if disturb else value)
        else:
            value = _apply(step.op, *(values[arg] for arg in step.args))
        values[place] = disturb(place, step, value.float()) if disturb else value.float()
        for arg in set(step.args):
            if last_use[arg] == place and arg not in stored:
                del values[arg]
    found = [
        products[int(steps[step].number)]
        if dtype == "int32"
        else _saturated(values[step], dtype).expand_as(products[0])
        for dtype, step in epilogue.stores
    ]
    if (heads := epilogue.heads) and heads.copies > 1:
        found[-1] = (
            found[-1].unflatten(2, (-1, heads.size)).repeat(1, 1, 1, heads.copies).flatten(2)
        )
    return [values[step] for _, step in epilogue.row_stores] + found


def run(problem: Problem, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Does what a kernel does, slowly."""
    whole = (slice(None),) * 3
    for part, reads, writes in problem.by_parts(tensors, outputs):
        with torch.autocast(tensors[0].device.type, enabled=False):
            inputs = inputs_of_block(part, reads, whole)
        values = results(part.full_epilogue, *inputs)
        for (store, at), value in zip(
            destinations(part, reads, writes, whole), values, strict=True
        ):
            store[at] = value.to(store.dtype)


def _saturated(value: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype not in FLOAT8:
        return value
    largest = torch.finfo(getattr(torch, dtype)).max
    return value.clamp(-largest, largest)


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.int8:
        return torch.bmm(a.double(), b.double()).long().int()
    if not a.is_cuda or a.dtype == torch.float32:
        return torch.bmm(a.float(), b.float())
    if a.element_size() == 1:
        a, b = a.bfloat16(), b.bfloat16()  # which holds every fp8 value
    return torch.bmm(a, b, out_dtype=torch.float32)


def _across_heads(op: str, size: int, *args: torch.Tensor) -> torch.Tensor:
    x, *others = (arg.unflatten(2, (-1, 2, size // 2)) for arg in args)
    if op == "partner":
        return x.flip(3).flatten(2)
    if op == "halves":
        return torch.stack([x[:, :, :, 0], others[0][:, :, :, 1]], 3).flatten(2)
    return x.sum((3, 4), keepdim=True).expand_as(x).flatten(2)


def _of_rows(op: str, x: torch.Tensor) -> torch.Tensor:
    if op == "row_sum":
        return x.sum(2, keepdim=True)
    greatest = x.amax(2, keepdim=True)
    if op == "row_max":
        return greatest
    return (x - greatest.masked_fill(greatest.isinf(), 0)).exp().sum(2, keepdim=True)


def _apply(op: str, *args: torch.Tensor) -> torch.Tensor:
    if op in ROUNDINGS:
        return args[0].to(getattr(torch, op))
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    result: torch.Tensor = getattr(torch, op)(*args)
    return result
