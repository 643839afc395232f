"""A record: what is needed to hold a program's contests without the program.

docs/deployment.md describes the format.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ..core.calls import Call, in_launch_order, is_tuned
from ..core.layouts import Layout
from ..core.problem import Problem
from ..system import locks
from ..system.documents import FileError, Kind, read_bytes
from ..system.files import digest

KIND = Kind("record", 5)


@dataclass(frozen=True)
class RecordedOp:
    """A call in an excerpt. ``{"value": 3}`` in its arguments is the excerpt's fourth value."""

    target: str
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class RecordedGraph:
    """An excerpt of a graph. Its values are its inputs, and then the results of its ops."""

    inputs: list[int]
    """Places in ``Fusion.tensors``."""
    ops: list[RecordedOp]
    outputs: list[int]


@dataclass(frozen=True)
class Fusion:
    tensors: list[Layout]
    operands: list[int]
    """Of the fused kernel."""
    written: list[int]
    whole: RecordedGraph
    """What each alternative to the fused kernel runs."""
    sequel: RecordedGraph
    """What is left to run after the fused kernel."""

    def __post_init__(self) -> None:
        places = (*self.operands, *self.written, *self.whole.inputs, *self.sequel.inputs)
        if not all(0 <= place < len(self.tensors) for place in places):
            raise ValueError("a fusion names a tensor that it does not have")


@dataclass(frozen=True)
class Item:
    """One contest: of a ``call`` on its ``operands``, or of a ``fusion``."""

    problem: Problem
    backends: str
    max_autotune: bool
    reserved_sms: int | None
    call: Call | None = None
    operands: dict[str, Layout] = field(default_factory=dict)
    bias_is_vector: bool = False
    """Whether the op was given it so, before any expansion. ATen's choices depend on that."""
    is_bucket: bool = False
    """Whether it is one size of a problem with dynamic shapes, whose one rival is ATen."""
    fusion: Fusion | None = None
    unsplit_dtypes: tuple[str, ...] = ()
    """Those for which the program forbids a split of K. Format 1 has none."""

    def __post_init__(self) -> None:
        if not is_tuned(self.problem):
            raise ValueError(f"{self.problem.op!r} in {self.problem.dtype!r} is not tuned")
        if not re.fullmatch(r"[\w, ]*", self.backends, re.ASCII):
            raise ValueError(f"{self.backends!r} is not a list of backends")
        if (self.call is None) == (self.fusion is None):
            raise ValueError("an item needs either a call or a fusion")
        if self.call and not self._is_its_problem(self.call):
            raise ValueError(f"the call is not {self.problem}")
        if self.call:  # a tool may have sorted the file's keys
            roles = in_launch_order(self.operands)
            object.__setattr__(self, "operands", {role: self.operands[role] for role in roles})

    def _is_its_problem(self, call: Call) -> bool:
        roles = in_launch_order(self.operands)
        return (
            {*roles} == {*self.operands}
            and all(len(self.operands[role].shape) in (2, 3) for role in "ab" if role in roles)
            and {"a", "b"} <= {*roles}
            and call.problem(self.operands) == self.problem
        )

    @property
    def identity(self) -> str:
        """Items that agree in this lead to the same stored decision."""
        rivals = (self.backends, self.max_autotune, self.bias_is_vector, self.is_bucket)
        machine = (self.reserved_sms, self.unsplit_dtypes)
        return digest(msgspec.to_builtins([self.problem, rivals, machine]))


@dataclass(frozen=True)
class _Body:
    gemms: list[Item]


def loads(content: bytes, origin: object) -> list[Item]:
    try:
        return msgspec.convert(KIND.loads(content, origin), _Body).gemms
    except (msgspec.ValidationError, KeyError) as error:
        raise FileError(f"{origin} is damaged: {error}") from None


def add(path: Path, items: Iterable[Item]) -> None:
    """To what the file holds. Several processes may do so at once."""
    if not os.path.isdir(path.parent):
        raise FileError(f"{path} cannot be written: there is no directory {path.parent}")

    def present() -> dict[str, Item]:
        content = read_bytes(path) if os.path.isfile(path) else b""
        return {item.identity: item for item in loads(content, path)} if content else {}

    present()  # a file of another kind is refused before a lock is put beside it
    # The host's lock is for a file system that has none.
    names = locks.of_host() / f"{digest(str(path))}.lock", path.with_name(f".{path.name}.lock")
    with locks.one_of(names[:1]), locks.one_of(names[1:]) as is_held:
        if not is_held:
            raise FileError(f"{path} cannot be written: another process keeps it locked")
        known = present()
        everything = known | {item.identity: item for item in items if item.identity not in known}
        if not known or len(everything) > len(known):
            KIND.write(path, KIND.dumps(gemms=msgspec.to_builtins(list(everything.values()))))
