"""What the cute kernels need to read across a head: limits, and the program for one column.

A thread has the product of a column's partner at hand, and computes the partner's steps again from
it. A head's sum is found in a pass of its own. So a program still runs on one element at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from ....core.epilogue import HEAD_OPS, Input, Step
from ....core.problem import Problem

SIZES = (32, 64, 128)
"""In the swapped kernel a head must lie within one warp, and partners a power of two apart."""


class HeadForm(NamedTuple):
    """What a kernel must know of ``Heads``. The number of copies arrives with the launch."""

    size: int
    widths: tuple[int, ...]


class Flattened(NamedTuple):
    """Steps without ``HEAD_OPS``.

    ``product 1`` is the partner's. The column's own side inputs are followed by the partner's, then
    by the head's sum, and last by whether the column is in the second half.
    """

    steps: list[Step]
    places: list[int]
    """Of the values that were asked for."""


def flattened(texts: tuple[str, ...], sides: int, wanted: Iterable[int]) -> Flattened:
    steps, found = list(map(Step.parse, texts)), dict[str, int]()

    def add(step: Step) -> int:
        return found.setdefault(str(step), len(found))  # as numbers, 0.0 and -0.0 are equal

    @functools.cache
    def place_of(old: int, of_partner: bool) -> int:
        step = steps[old]
        if step.op == "partner":
            return place_of(step.args[0], not of_partner)
        if step.op == "head_sum":
            return add(Step("side", (), 2 * sides))
        if step.op in ("product", "side"):
            skipped = of_partner * (sides if step.op == "side" else 1)
            return add(step._replace(number=step.number + skipped))
        args = tuple(place_of(arg, of_partner) for arg in step.args)
        if step.op == "halves":
            is_second = add(Step("side", (), 2 * sides + 1))
            return add(Step("where", (is_second, *(args if of_partner else args[::-1]))))
        return add(step._replace(args=args))

    places = [place_of(place, False) for place in wanted]
    return Flattened([*map(Step.parse, found)], places)


def summands(texts: tuple[str, ...]) -> list[int]:
    return [step.args[0] for step in map(Step.parse, texts) if step.op == "head_sum"]


@functools.lru_cache(maxsize=256)
def read_across(texts: tuple[str, ...]) -> frozenset[int]:
    """The side inputs that a column needs at other columns than its own."""
    steps = list(map(Step.parse, texts))
    needed = {step.args[0] for step in steps if step.op in ("partner", "head_sum")}
    for place in reversed(range(len(steps))):
        needed.update(steps[place].args if place in needed else ())
    return frozenset(int(steps[place].number) for place in needed if steps[place].op == "side")


def is_paired(side: Input) -> bool:
    """Whether two neighbouring columns can be read at once."""
    outer, row, col = side.strides
    return side.aligned and col == 1 and not (outer % 2 or row % 2 or side.offset % 2)


def refusal(problem: Problem) -> str | None:
    epilogue, heads = problem.full_epilogue, problem.heads
    assert heads is not None
    if heads.size not in SIZES or problem.n % heads.size:
        return f"heads are covered with {', '.join(map(str, SIZES))} columns"
    if problem.experts or problem.products > 1 or len(epilogue.stores) > len(epilogue.outputs):
        return "heads are not covered for experts or gated pairs"
    sums = summands(epilogue.steps)
    if len(sums) > 1 or any(_depends_on_heads(epilogue.parsed, place) for place in sums):
        return "one sum over each head is covered, of values that each depend on one column"
    return None


def _depends_on_heads(steps: list[Step], last: int) -> bool:
    depends: list[bool] = []
    for step in steps[: last + 1]:
        depends.append(step.op in HEAD_OPS or any(depends[arg] for arg in step.args))
    return depends[last]
