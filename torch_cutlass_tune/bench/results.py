"""Reads the times back from a file that ``cutlass-tune bench`` wrote."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import msgspec

from ..offline.workloads import Case
from ..system.documents import FileError, decode, read_bytes

FORMAT = 1

Size = Annotated[int, msgspec.Meta(gt=0)]
Time = Annotated[float, msgspec.Meta(gt=0)]


class CaseTime(msgspec.Struct):
    time_us: Time


class ModelTime(msgspec.Struct):
    time_ms: Time


class TimedCase(msgspec.Struct, rename={"group": "class"}):
    group: str
    op: str
    b: Size
    m: Size
    n: Size
    k: Size
    arms: dict[str, CaseTime]

    @property
    def case(self) -> Case:
        return Case(self.group, self.op, self.b, self.m, self.n, self.k)


class TimedModel(msgspec.Struct):
    name: str
    arms: dict[str, ModelTime]


class Versioned(msgspec.Struct):
    format: int


class Results(Versioned):
    gpu: str
    cases: list[TimedCase]
    models: list[TimedModel] = []


def read(path: Path) -> Results:
    content = decode(read_bytes(path), path)
    try:
        number = msgspec.json.decode(content, type=Versioned).format
        if number == FORMAT:
            return msgspec.json.decode(content, type=Results)
    except msgspec.DecodeError as error:
        raise FileError(f"{path} does not hold results of `cutlass-tune bench`: {error}") from None
    raise FileError(f"{path} has format {number}; this release reads results of format {FORMAT}")
