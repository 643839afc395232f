"""One stored decision and its JSON. docs/cache.md describes the format."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..decision import Decision
from ..files import digest
from ..problem import Problem
from ..settings import Search

FORMAT = 6

_LATER_FIELDS = ("epilogue", "b_dtype", "fast_accum", "tf32")  # than format 1's problem has


@dataclass(frozen=True)
class Key:
    """What a decision is about."""

    problem: Problem
    gpu: str
    sms: int

    @property
    def name(self) -> str:
        """The same in every format."""
        fields = asdict(self)
        for name in _LATER_FIELDS:
            if not fields["problem"][name]:
                del fields["problem"][name]
        return digest(fields)


@dataclass(frozen=True)
class Conditions:
    """How a decision was reached. Tuning reuses it only under the same conditions."""

    kernels: str
    """The hash of the kernels' sources."""
    tuner: str
    """The hash of the rest of the package."""
    toolchain: str
    torch: str
    search: Search
    rivals: str
    """The hash of the names of the stock choices in the contest."""


@dataclass(frozen=True)
class Entry:
    key: Key
    conditions: Conditions
    decision: Decision

    def to_json(self) -> str:
        fields = {
            "format": FORMAT,
            "gpu": self.key.gpu,
            "sms": self.key.sms,
            "conditions": asdict(self.conditions),
            "decision": self.decision.to_dict(),
        }
        return json.dumps(fields, indent=1)


def read(path: Path) -> Entry | None:
    """The entry in a file, unless the file is missing, damaged or of a later format."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] not in range(1, FORMAT + 1):
            return None
        conditions = dict(fields["conditions"])
        search: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in dict(conditions["search"]).items()
        }
        # Other fields that an earlier format lacks have defaults which describe it.
        if fields["format"] < 3:
            conditions["kernels"] = conditions["tuner"] = conditions.pop("sources")
            search |= {"basin_probes": False, "max_refine_iters": 0}
        decision = Decision.from_dict(fields["decision"])
        entry = Entry(
            Key(decision.problem, fields["gpu"], fields["sms"]),
            Conditions(**{**conditions, "search": Search(**search)}),
            decision,
        )
        hash(entry)  # fails for a list or an object in the place of a plain value
        return entry if _is_sound(entry) else None
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return None


def _is_sound(entry: Entry) -> bool:
    """Whether all that is computed with has the right type and range."""
    decision, problem = entry.decision, entry.key.problem
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    times = [m.time_us for m in decision.measured]
    times += [time for f in decision.finalists for time in (f.time_us, f.spaced_time_us)]
    names = [entry.conditions.toolchain, decision.reason, *(f.name for f in decision.finalists)]
    names += [name for m in decision.measured for name in (m.family, m.kernel)]
    return (
        all(type(size) is int and size > 0 for size in sizes)
        and all(math.isfinite(time) and time > 0 for time in times)
        and all(math.isfinite(f.noise_us + f.host_us) for f in decision.finalists)
        and all(isinstance(name, str) for name in names)
        and any(finalist.name == decision.choice for finalist in decision.finalists)
    )
