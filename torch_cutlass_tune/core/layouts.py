"""Reads tensors of any shape as the rows and columns of a GEMM."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .epilogue import Input, Resize
from .problem import ALIGNMENT_BYTES, Operand


def name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    aligned: bool

    @classmethod
    def of(cls, tensor: Any, address: int | None = None) -> Layout:
        """A fake tensor has no ``address``, and its storage is taken to be aligned."""
        if address is None:
            address = int(tensor.storage_offset()) * tensor.element_size()
        is_aligned = address % ALIGNMENT_BYTES == 0
        return cls(tuple(tensor.shape), tuple(tensor.stride()), name_of(tensor.dtype), is_aligned)

    def resized(self, new: Resize) -> Layout:
        return replace(self, shape=(*map(new, self.shape),), strides=(*map(new, self.strides),))

    def as_operand(self) -> Operand:
        return Operand.broadcast(self.shape, self.strides, self.aligned)

    def as_addend(self, m: int) -> Input:
        """When it is broadcast to a GEMM's result."""
        return Input(self.dtype, self.as_operand().strides, m, aligned=self.aligned)

    def as_side(self, frame: tuple[int, ...], batch: int, m: int, width: int) -> Input | None:
        """When it is broadcast to ``frame``, which is then viewed as rows of ``width``.

        ``None`` if its columns are not evenly spaced, or its rows take more than two strides.
        Sizes may be symbolic, so they are only ever compared for equality.
        """
        own = [0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True)]
        strides = [0] * (len(frame) - len(own)) + own
        runs: list[tuple[int, int]] = []  # of evenly spaced elements, innermost first
        for size, stride in zip(frame[::-1], strides[::-1], strict=False):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        if not runs or runs[0][0] % width != 0:
            return None
        (length, col), *rows = runs
        if length != width:
            rows.insert(0, (length // width, col * width))

        if len(rows) == 2:
            (period, row), (_, outer) = rows
            return Input(self.dtype, (outer, row, col), period, aligned=self.aligned)
        if len(rows) > 2:
            return None
        row = rows[0][1] if rows and batch * m != 1 else 0
        return Input(self.dtype, (m * row if batch != 1 else 0, row, col), m, aligned=self.aligned)
