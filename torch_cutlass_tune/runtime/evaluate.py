"""A problem in torch's own ops: the reference for its kernels, and their fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ..core.epilogue import FLOAT8, ROUNDINGS, SOURCES, Epilogue, Step
from ..core.problem import Problem
from .widen import block_scaled, widened

Block = tuple[slice, slice, slice]
"""Of batches, rows and columns."""


def inputs_of_block(
    problem: Problem, tensors: Sequence[torch.Tensor], block: Block
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The products, in float32 or int32, and the side inputs."""
    batches, rows, cols = block
    a, *others = (
        tensor.as_strided(x.shape, x.strides, tensor.storage_offset() + x.offset)
        for tensor, x in zip(tensors, problem.inputs(), strict=True)
    )
    count, first_side = problem.products, problem.first_side - 1
    groups, sides, left = others[count:first_side], others[first_side:], a[batches, rows]
    if problem.groups and problem.groups.of_a:
        left = block_scaled(a, groups.pop(0), problem.groups.height, rows)
    is_narrow = problem.is_quantised or problem.groups
    weights = (
        widened(problem, b, groups[i::count], cols) if is_narrow else b[:, :, cols]
        for i, b in enumerate(others[:count])
    )
    products = [_multiply(left, b[batches]) for b in weights]
    numbers = torch.arange(problem.batch * problem.m, device=a.device)
    numbers = numbers.view(problem.batch, problem.m)[batches, rows]
    return products, [x[numbers // x.shape[1], numbers % x.shape[1], cols] for x in sides]


def stores_of(problem: Problem, outputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The parts of the outputs that ``Epilogue.stores`` lists, as batches of matrices."""
    for output in outputs:
        yield from output.view(problem.batch, problem.m, -1).split(problem.n, dim=2)


def results(
    epilogue: Epilogue,
    products: Sequence[torch.Tensor],
    sides: Sequence[torch.Tensor],
    disturb: Callable[[int, Step, torch.Tensor], torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """Each store's values in float32 or int32. ``disturb`` may change what each step gives."""
    steps = epilogue.parsed
    stored = [step for _, step in epilogue.stores]
    last_use = {arg: place for place, step in enumerate(steps) for arg in step.args}
    values: dict[int, torch.Tensor] = {}
    for place, step in enumerate(steps):
        if step.op == "constant":
            value = torch.full((), step.number, device=products[0].device, dtype=torch.float64)
        elif step.op in SOURCES:
            value = (products if step.op == "product" else sides)[int(step.number)]
        else:
            value = _apply(step.op, *(values[arg] for arg in step.args))
        values[place] = disturb(place, step, value.float()) if disturb else value.float()
        for arg in set(step.args):
            if last_use[arg] == place and arg not in stored:
                del values[arg]
    return [
        products[int(steps[step].number)]
        if dtype == "int32"
        else _saturated(values[step], dtype).expand_as(products[0])
        for dtype, step in epilogue.stores
    ]


def run(problem: Problem, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Does what a kernel does, slowly."""
    whole = (slice(None),) * 3
    with torch.autocast(tensors[0].device.type, enabled=False):
        inputs = inputs_of_block(problem, tensors, whole)
    values = results(problem.full_epilogue, *inputs)
    for store, value in zip(stores_of(problem, outputs), values, strict=True):
        store.copy_(value)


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


def _apply(op: str, *args: torch.Tensor) -> torch.Tensor:
    if op in ROUNDINGS:
        return args[0].to(getattr(torch, op))
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    result: torch.Tensor = getattr(torch, op)(*args)
    return result
