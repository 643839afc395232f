"""Frozen records of the pointwise work that is fused after a GEMM."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1}
"""What an epilogue can read."""

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

STORE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, **dict.fromkeys(FLOAT8, 1)}
"""What it can write. An ``int32`` is an integer product itself, and fp8 saturates."""

Resize = Callable[[Any], Any]
"""Gives a new value for each size, stride or offset of a record, in a fixed order."""

MAX_STEPS, MAX_SIDES, MAX_STORES = 128, 6, 4

SOURCES = ("product", "side", "constant")
ROUNDINGS = ("bfloat16", "float16")
ARITY = {
    **dict.fromkeys(ROUNDINGS, 1),
    **dict.fromkeys(("neg", "abs", "reciprocal", "sqrt", "rsqrt", "sign", "relu"), 1),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log1p"), 1),
    **dict.fromkeys(("tanh", "sigmoid", "erf", "erfc", "floor", "ceil", "trunc", "round"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum"), 2),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), 2),
    "where": 3,
}
"""The ops on float32, named as in torch. A truth value is 0 or 1."""

HEAD_OPS = {"partner": 1, "halves": 2, "head_sum": 1}
"""The ops that depend on ``Heads``, with their arities:

- ``partner``: the value at the same place in the head's other half.
- ``halves``: its first argument in the head's first half, and its second in the other.
- ``head_sum``: the sum over the head.
"""

ROW_OPS = {"row_sum": 1, "row_max": 1, "row_sum_exp": 1}
"""The statistics of a whole row. Steps that read one read no value that differs along the row.

``row_sum_exp`` adds up exp(value - the row's maximum), with 0 in place of an infinite maximum.
"""

_ARITIES = ARITY | HEAD_OPS | ROW_OPS


class Step(NamedTuple):
    """One value. As text: ``product 0``, ``side 1``, ``constant 0.5``, or ``mul 3 4``."""

    op: str
    args: tuple[int, ...] = ()
    """The places of earlier steps."""
    number: float = 0
    """For a source: which product or side input, or the constant."""

    @classmethod
    def parse(cls, text: str) -> Step:
        op, *words = text.split()
        if op in SOURCES and len(words) == 1:
            return cls(op, (), float(words[0]) if op == "constant" else int(words[0]))
        if _ARITIES.get(op) != len(words):
            raise ValueError(f"{text!r} is not a step of an epilogue")
        return cls(op, tuple(map(int, words)))

    def __str__(self) -> str:
        return " ".join(map(str, (self.op, *(self.args or [self.number]))))


@dataclass(frozen=True)
class Input:
    """A tensor read as rows of columns. The rows of all batches are counted through.

    Element (row, col) lies at ``offset + row // period * strides[0] + row % period * strides[1]
    + col * strides[2]``, so a broadcast over the batch of a 3-D linear needs no copy.
    """

    dtype: str
    strides: tuple[int, int, int]
    period: int
    offset: int = 0
    aligned: bool = True
    """Whether the tensor starts on a 16-byte boundary."""

    def resized(self, new: Resize) -> Input:
        outer, row, col, period, offset = map(new, (*self.strides, self.period, self.offset))
        return Input(self.dtype, (outer, row, col), period, offset, self.aligned)


@dataclass(frozen=True)
class Output:
    """A contiguous tensor. Two steps lie side by side, as in the product with a stacked weight.

    One that follows from a row's statistics has one value for each row. Such outputs come first.
    """

    dtype: str
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Heads:
    """Runs of ``size`` columns, such as attention's heads, within which columns read each other."""

    size: int
    widths: tuple[int, ...]
    """For each side input: if not 0, it has only so many columns, which repeat along the row."""
    copies: int = 1
    """How many times in a row the last output holds each head, as grouped queries need."""


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[str, ...]
    sides: tuple[Input, ...]
    outputs: tuple[Output, ...]
    second_b: Input | None = None
    """The weight of ``product 1`` in a gated pair. Its rows are K."""
    followed_by: str = ""
    """Names the work that Inductor would have put in one kernel with this, such as a norm."""
    heads: Heads | None = None

    def __post_init__(self) -> None:
        counts = {"product": self.products, "side": len(self.sides)}
        for place, step in enumerate(self.parsed):
            is_known = step.op not in counts or step.number in range(counts[step.op])
            if not is_known or any(arg not in range(place) for arg in step.args):
                raise ValueError(f"step {place}, {str(step)!r}, reads what is not there")
            if step.op in HEAD_OPS and self.heads is None:
                raise ValueError("a step reads across a head, but there are no heads")
        if not self.outputs or any(
            dtype not in STORE_BYTES
            or step not in range(len(self.steps))
            or (dtype == "int32" and self.parsed[step].op != "product")
            for dtype, step in self.stores
        ):
            raise ValueError(f"an epilogue cannot write {self.outputs}")
        per_row = steps_per_row(self.steps)
        if any(step in per_row for _, step in self.stores) or any(
            dtype not in (*ROUNDINGS, "float32") for dtype, _ in self.row_stores
        ):
            raise ValueError(f"an epilogue cannot write {self.outputs} in that order or dtype")
        if any(side.dtype not in DTYPE_BYTES for side in self.sides):
            raise ValueError(f"an epilogue cannot read {self.sides}")
        if heads := self.heads:
            is_sound = min(heads.size, heads.copies) > 0 and len(heads.widths) == len(self.sides)
            if not is_sound or not {*heads.widths} <= {0, heads.size, heads.size // 2}:
                raise ValueError(f"an epilogue cannot have {heads}")

    @classmethod
    def of_op(
        cls, scales: Sequence[Input], bias: Input | None, alpha: float, beta: float, out_dtype: str
    ) -> Epilogue:
        """What torch's own ops do after the product: ``alpha * product * scales + beta * bias``."""
        steps = [Step("product")]

        def add(op: str, *args: int, number: float = 0) -> int:
            steps.append(Step(op, args, number))
            return len(steps) - 1

        def scaled(place: int, by: float) -> int:
            return place if by == 1 else add("mul", place, add("constant", number=float(by)))

        result = scaled(0, alpha)
        for index in range(len(scales)):
            result = add("mul", result, add("side", number=index))
        if bias and beta != 0:  # with 0, torch ignores the bias, NaN included
            result = add("add", result, scaled(add("side", number=len(scales)), beta))
        sides = (*scales, bias) if bias else tuple(scales)
        return cls(tuple(map(str, steps)), sides, (Output(out_dtype, (result,)),))

    @property
    def parsed(self) -> list[Step]:
        return [Step.parse(text) for text in self.steps]

    def resized(self, new: Resize) -> Epilogue:
        sides = tuple(side.resized(new) for side in self.sides)
        return replace(self, sides=sides, second_b=self.second_b and self.second_b.resized(new))

    def without_roundings(self) -> Epilogue:
        places: list[int] = []
        texts: dict[str, int] = {}
        for step in self.parsed:
            args = tuple(places[arg] for arg in step.args)
            text = str(step._replace(args=args))
            places.append(args[0] if step.op in ROUNDINGS else texts.setdefault(text, len(texts)))
        outputs = (Output(x.dtype, tuple(places[step] for step in x.steps)) for x in self.outputs)
        return replace(self, steps=tuple(texts), outputs=tuple(outputs))

    @property
    def products(self) -> int:
        return 2 if self.second_b else 1

    @property
    def side_widths(self) -> tuple[int, ...]:
        """As ``Heads.widths``."""
        return self.heads.widths if self.heads else (0,) * len(self.sides)

    @property
    def copies(self) -> list[int]:
        """For each output, how many times it holds each head."""
        return [*[1] * (len(self.outputs) - 1), self.heads.copies if self.heads else 1]

    @property
    def stores(self) -> list[tuple[str, int]]:
        """The dtype and the step of each M x N matrix that is written."""
        matrices = self.outputs[len(self.row_stores) :]
        return [(output.dtype, step) for output in matrices for step in output.steps]

    @property
    def row_stores(self) -> list[tuple[str, int]]:
        """Likewise, of the outputs that have one value for each row."""
        per_row = {(step,) for step in steps_per_row(self.steps)}
        leading = itertools.takewhile(lambda output: output.steps in per_row, self.outputs)
        return [(output.dtype, output.steps[0]) for output in leading]

    @property
    def ops(self) -> tuple[str, ...]:
        """What is computed, each op once, and any dtype other than 16-bit that is written."""
        names = [step.op for step in self.parsed if step.op not in (*SOURCES, *ROUNDINGS)]
        names += ["repeat"] * (self.copies[-1] > 1)
        names += [dtype for dtype, _ in self.stores if dtype not in ROUNDINGS or not names]
        return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=1024)
def steps_per_row(texts: tuple[str, ...]) -> frozenset[int]:
    """The places of a row's statistics, and of the steps that follow from them."""
    per_row, per_element = set[int](), set[int]()
    for place, step in enumerate(map(Step.parse, texts)):
        reads_rows = not per_row.isdisjoint(step.args)
        reads_elements = step.op in ("product", "side") or not per_element.isdisjoint(step.args)
        if reads_rows and (reads_elements or step.op in ROW_OPS):
            raise ValueError(f"step {place}, {str(step)!r}, needs a statistic before it is known")
        if reads_rows or step.op in ROW_OPS:
            per_row.add(place)
        elif reads_elements:
            per_element.add(place)
    return frozenset(per_row)
