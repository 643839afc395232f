"""Decisions and binaries as one piece: an export. docs/deployment.md describes the format."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from .. import store
from ..build import cache, pool
from ..build.source import Binary, Source
from ..core.calls import is_tuned
from ..core.settings import Settings
from ..kernels import FAMILIES, source_of
from ..system.documents import FileError, Kind, read_bytes
from . import fingerprint
from .entry import Entry

KIND = Kind("export", 1)


@dataclass(frozen=True)
class Packed:
    """A file of the cache's ``binaries``."""

    name: str
    symbol: str
    sha256: str
    binary: Binary

    def __post_init__(self) -> None:
        if not cache.NAME.fullmatch(self.name) or not re.fullmatch(r"\w+", self.symbol, re.ASCII):
            raise ValueError(f"{self.name!r}, with {self.symbol!r}, does not name a binary of ours")
        if hashlib.sha256(self.binary.code).hexdigest() != self.sha256:
            raise ValueError(f"{self.name} does not match its checksum")


@dataclass(frozen=True)
class Bundle:
    entries: list[Entry]
    binaries: list[Packed] = field(default_factory=list)

    def dumps(self) -> bytes:
        return KIND.dumps(
            decisions=[entry.to_fields() for entry in self.entries],
            binaries=msgspec.to_builtins(self.binaries),
        )

    @classmethod
    def loads(cls, content: bytes, origin: object) -> Bundle:
        """All of it is checked before any of it is used."""
        fields = KIND.loads(content, origin)
        try:
            body = msgspec.convert(fields, _Body)
        except msgspec.ValidationError as error:
            raise FileError(f"{origin} is damaged: {error}") from None
        entries = []
        for place, entry in enumerate(body.decisions, 1):
            try:
                entries.append(_vetted(Entry.from_fields(entry)))
            except ValueError as error:
                raise FileError(f"{origin} cannot be used: decision {place}: {error}") from None
        return cls(entries, body.binaries)

    @classmethod
    def read(cls, path: Path) -> Bundle:
        return cls.loads(read_bytes(path), path)

    def install(self, cache_dir: Path) -> bool:
        """Whether all is there afterwards. Binaries go first, so no decision is seen without."""
        paths = [cache.directory(cache_dir) / packed.name for packed in self.binaries]
        for path, packed in zip(paths, self.binaries, strict=True):
            if cache.load(path) is None:
                cache.save(path, packed.symbol, packed.binary)
        return all(map(cache.load, paths)) and all(
            store.save(cache_dir, entry) for entry in self.entries
        )


@dataclass(frozen=True)
class _Body:
    decisions: list[dict[str, Any]]
    binaries: list[Packed]


def is_current(entry: Entry) -> bool:
    """Whether it is about this release's kernels. Any other's are built and checked anew."""
    return entry.conditions.kernels == fingerprint.kernels()


def sources(entry: Entry) -> Iterator[Source]:
    """Of all our finalists: a fusion's contest or other settings may pick any of them."""
    names = {finalist.name for finalist in entry.decision.finalists}
    for measurement in entry.decision.measured:
        if str(measurement) in names:
            if measurement.family not in FAMILIES:
                raise ValueError(f"there is no kernel family {measurement.family!r}")
            yield source_of(measurement.candidate, entry.key.problem)


def kernels_of(entries: Iterable[Entry]) -> set[tuple[Source, str]]:
    """Each source, with the marks of the toolchain that built it."""
    return {(s, cache.marks(e.conditions.toolchain)) for e in entries for s in sources(e)}


def pack(kernels: Iterable[tuple[Source, str]], settings: Settings) -> list[Packed]:
    """Those of which the cache has a binary."""
    packed = {}
    for source, marks in kernels:
        if found := pool.cached(source, settings, marks):
            path, binary = found
            checksum = hashlib.sha256(binary.code).hexdigest()
            packed[path.name] = Packed(path.name, source.symbol, checksum, binary)
    return [packed[name] for name in sorted(packed)]


def _vetted(entry: Entry) -> Entry:
    problem = entry.key.problem
    if not is_tuned(problem):
        raise ValueError(f"{problem.op!r} in {problem.dtype!r} is not a GEMM that is tuned")
    if is_current(entry):
        list(sources(entry))  # raises for a name that spells no kernel
    return entry
