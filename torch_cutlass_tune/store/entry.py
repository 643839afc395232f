"""One stored decision and its JSON. docs/cache.md describes the format."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..core.decision import Decision
from ..core.problem import Problem
from ..core.settings import Search
from ..system.files import digest

FORMAT = 10

# Those that format 1's problem lacks.
_LATER_FIELDS = ("epilogue", "b_dtype", "fast_accum", "tf32", "groups", "experts", "sum", "joined")


@dataclass(frozen=True)
class Key:
    """What a decision is about."""

    problem: Problem
    gpu: str
    sms: int

    @functools.cached_property
    def name(self) -> str:
        """The same in every format."""
        fields = asdict(self)
        for name in _LATER_FIELDS:
            if not fields["problem"][name]:
                del fields["problem"][name]
        if self.problem.epilogue and not self.problem.heads:
            del fields["problem"]["epilogue"]["heads"]
        return digest(fields)


@dataclass(frozen=True)
class Conditions:
    """How a decision was reached. Tuning reuses it only under the same conditions."""

    kernels: str
    """The hash of the kernels' sources."""
    tuner: str
    """The hash of the code that searches, times and decides."""
    toolchain: str
    torch: str
    search: Search
    rivals: str
    """The hash of the names of the stock choices in the contest."""

    @functools.cached_property
    def name(self) -> str:
        """The same as in format 6, for all that it could say."""
        fields = asdict(self)
        if not self.search.unsplit_dtypes:
            del fields["search"]["unsplit_dtypes"]
        return digest(fields)


@dataclass(frozen=True)
class Entry:
    key: Key
    conditions: Conditions
    decision: Decision

    def to_fields(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "gpu": self.key.gpu,
            "sms": self.key.sms,
            "conditions": asdict(self.conditions),
            "decision": self.decision.to_dict(),
        }

    @classmethod
    def from_fields(cls, fields: Any) -> Entry:
        """``ValueError`` says why they are no entry."""
        try:
            stored = msgspec.convert(_migrated(fields), _Stored)
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"a field is missing or malformed ({error})") from None
        decision = stored.decision
        _check(decision)
        return cls(Key(decision.problem, stored.gpu, stored.sms), stored.conditions, decision)


@dataclass(frozen=True)
class _Stored:
    gpu: str
    sms: int
    conditions: Conditions
    decision: Decision


class LaterFormatError(ValueError):
    """A later release wrote the entry."""


def parse(content: bytes) -> Entry:
    """``ValueError`` says why it is no entry."""
    try:
        return Entry.from_fields(json.loads(content))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read(path: Path) -> Entry | None:
    """The entry in a file, unless the file is missing, damaged or of a later format."""
    try:
        return parse(path.read_bytes())
    except (OSError, ValueError):
        return None


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Other fields that an earlier format lacks have defaults which describe it."""
    if fields["format"] > FORMAT:
        raise LaterFormatError(
            f"it has format {fields['format']}, and this release reads up to {FORMAT}: "
            "upgrade torch-cutlass-tune"
        )
    if fields["format"] >= 3:
        return fields
    old = fields["conditions"]
    search = old["search"] | {"basin_probes": False, "max_refine_iters": 0}
    hashes = dict.fromkeys(("kernels", "tuner"), old["sources"])
    return fields | {"conditions": old | hashes | {"search": search}}


def _check(decision: Decision) -> None:
    """That all that is computed with is in range."""
    problem, finalists = decision.problem, decision.finalists
    times = [m.time_us for m in decision.measured]
    times += [time for f in finalists for time in (f.time_us, f.spaced_time_us)]
    others = [decision.tuning_seconds, *(x for f in finalists for x in (f.noise_us, f.host_us))]
    sizes = (problem.batch, problem.m, problem.n, problem.k, problem.weight_count)
    if not all(0 < size < 2**63 for size in sizes):
        raise ValueError("a size is out of range")
    if not all(0 < time < math.inf for time in times) or not all(0 <= x < math.inf for x in others):
        raise ValueError("a time is out of range")
    if not any(finalist.name == decision.choice for finalist in finalists):
        raise ValueError("its winner is not among its finalists")
