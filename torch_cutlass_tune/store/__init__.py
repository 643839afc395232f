"""Decisions on disk, one JSON file each. docs/how-it-works.md describes the format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..decision import Decision
from ..files import digest, write_to_cache
from ..problem import Problem
from ..settings import Search

FORMAT = 2
_READABLE = (1, 2)  # format 1 lacks `families` and `split`, which then have their defaults


@dataclass(frozen=True)
class Key:
    """What a decision is about."""

    problem: Problem
    gpu: str
    sms: int


@dataclass(frozen=True)
class Conditions:
    """How a decision was reached. It is reused only under the same conditions."""

    sources: str
    """The hash of our kernels and of the tuner."""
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


def read(path: Path) -> Entry | None:
    """The entry in a file, unless the file is missing, damaged or of a later format."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] not in _READABLE:
            return None
        decision = Decision.from_dict(fields["decision"])
        conditions = fields["conditions"]
        search: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in dict(conditions["search"]).items()
        }
        return Entry(
            Key(decision.problem, fields["gpu"], fields["sms"]),
            Conditions(**{**conditions, "search": Search(**search)}),
            decision,
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def load(cache_dir: Path, key: Key, conditions: Conditions) -> Decision | None:
    entry = read(_path(cache_dir, key, conditions))
    if entry is None or (entry.key, entry.conditions) != (key, conditions):
        return None
    return replace(entry.decision, source="stored")


def save(cache_dir: Path, entry: Entry) -> None:
    fields = {
        "format": FORMAT,
        "gpu": entry.key.gpu,
        "sms": entry.key.sms,
        "conditions": asdict(entry.conditions),
        "decision": entry.decision.to_dict(),
    }
    path = _path(cache_dir, entry.key, entry.conditions)
    write_to_cache(cache_dir, path, json.dumps(fields, indent=1).encode())


def _path(cache_dir: Path, key: Key, conditions: Conditions) -> Path:
    return cache_dir / "decisions" / digest(asdict(key)) / f"{digest(asdict(conditions))}.json"
