"""Declares a kernel's argument once: this gives its C++ declaration, and packs its values."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .formula import Formula
from .plan import Arguments, Pointer, TensorMap


@dataclass(frozen=True)
class Scalar:
    name: str
    """In C++."""
    format: str
    """As ``struct.pack`` takes it."""
    size: int
    alignment: int


INT, INT64 = Scalar("int", "<i", 4, 4), Scalar("int64_t", "<q", 8, 8)
UINT64 = Scalar("uint64_t", "<Q", 8, 8)
FLOAT, POINTER = Scalar("float", "<f", 4, 4), Scalar("void*", "<Q", 8, 8)
TENSOR_MAP = Scalar("cute::TmaDescriptor", "128s", 128, 64)


class _Member(NamedTuple):
    type: Scalar | Struct
    length: int | None
    offset: int


class Struct:
    """A member is a type, or a type and the length of an array of it."""

    def __init__(self, name: str, **members: Scalar | Struct | tuple[Scalar | Struct, int]) -> None:
        self.name, self.alignment = name, 1
        self._members: dict[str, _Member] = {}
        end = 0
        for member, declared in members.items():
            kind, length = declared if isinstance(declared, tuple) else (declared, None)
            offset = end + -end % kind.alignment
            self._members[member] = _Member(kind, length, offset)
            self.alignment = max(self.alignment, kind.alignment)
            end = offset + kind.size * (length or 1)
        self.size: int = end + -end % self.alignment

    def declaration(self) -> str:
        """With those of the structs in it, and assertions that the compiler agrees on offsets."""
        members = self._members.items()
        inner = [x.type.declaration() for _, x in members if isinstance(x.type, Struct)]
        lines = [
            f"  {x.type.name} {name}{f'[{x.length}]' * bool(x.length)};" for name, x in members
        ]
        checks = [f"OFFSET_OF({self.name}, {name}) == {x.offset}" for name, x in members]
        checks = [f"static_assert({x});" for x in (*checks, f"sizeof({self.name}) == {self.size}")]
        return "\n".join([*dict.fromkeys(inner), f"struct {self.name} {{", *lines, "};", *checks])

    def pack(self, **values: Any) -> Arguments:
        """A struct's value is a mapping, and an array's a sequence. What is left out is zero."""
        scalars, fields, formulas = bytearray(self.size), [], []
        for offset, kind, value in self._leaves(values, 0):
            if isinstance(value, Pointer | TensorMap):
                fields.append((offset, value))
            elif isinstance(value, Formula):
                formulas.append((offset, kind.name, value))
            else:
                struct.pack_into(kind.format, scalars, offset, value)
        return Arguments(bytes(scalars), tuple(fields), tuple(formulas))

    def _leaves(self, values: Mapping[str, Any], start: int) -> Iterator[tuple[int, Scalar, Any]]:
        for name, value in values.items():
            kind, length, offset = self._members[name]
            assert length is None or len(value) <= length
            for index, element in enumerate(value if length else [value]):
                at = start + offset + index * kind.size
                if isinstance(kind, Struct):
                    yield from kind._leaves(element, at)
                else:
                    yield at, kind, element
