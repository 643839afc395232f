"""Decisions on disk: a directory for each key, and in it a file for each set of conditions."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

from .. import locks
from ..files import digest, write_to_cache
from .entry import FORMAT, Conditions, Entry, Key, read

__all__ = ["FORMAT", "Conditions", "Entry", "Key", "read"]

_RECENT = 256  # keys; reading a whole store that has grown for years would take seconds


def load(cache_dir: Path, key: Key, conditions: Conditions) -> Entry | None:
    entry = read(path_of(cache_dir, key.name, conditions.name))
    return entry if entry and (entry.key, entry.conditions) == (key, conditions) else None


def save(cache_dir: Path, entry: Entry) -> bool:
    """Whether it is there afterwards. A read-only cache that has it already is no fault."""
    if load(cache_dir, entry.key, entry.conditions) == entry:
        return True
    path = path_of(cache_dir, entry.key.name, entry.conditions.name)
    return write_to_cache(cache_dir, path, json.dumps(entry.to_fields(), indent=1).encode())


def path_of(cache_dir: Path, key_name: str, conditions_name: str) -> Path:
    return cache_dir / "decisions" / key_name / f"{conditions_name}.json"


def entries(cache_dir: Path, key: Key) -> list[Entry]:
    """Those for one key, under any conditions."""
    found = (read(path) for path, _ in _listing(cache_dir / "decisions" / key.name, ".json"))
    return [entry for entry in found if entry is not None and entry.key == key]


def recent_entries(cache_dir: Path) -> list[Entry]:
    """Those of the keys that were written last."""
    directories = sorted(_listing(cache_dir / "decisions", ""), key=lambda item: -item[1])
    recent = (file for path, _ in directories[:_RECENT] for file in _listing(path, ".json"))
    return [entry for file in recent if (entry := _read_once(*file)) is not None]


def files(cache_dir: Path) -> list[Path]:
    """One for each entry, readable or not."""
    directories = _listing(cache_dir / "decisions", "")
    return [file for path, _ in directories for file, _ in _listing(path, ".json")]


def all_entries(cache_dir: Path) -> list[Entry]:
    return [entry for entry in map(read, files(cache_dir)) if entry is not None]


def contents(cache_dir: Path) -> str:
    """Changes when an entry is added or removed."""
    return digest([path.parts[-2:] for path in files(cache_dir)])


def lock(cache_dir: Path, key: Key, patience_s: float) -> contextlib.AbstractContextManager[bool]:
    """Held while a key is tuned, so that processes which start together tune it once."""
    return locks.one_of([cache_dir / "locks" / f"{key.name}.lock"], patience_s)


def _listing(directory: Path, suffix: str) -> list[tuple[Path, int]]:
    """The paths that end so, by name, and when each was changed."""
    found = []
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(directory)):
            with contextlib.suppress(OSError):
                if name.endswith(suffix):
                    found.append((directory / name, (directory / name).stat().st_mtime_ns))
    return found


@functools.lru_cache(maxsize=4 * _RECENT)
def _read_once(path: Path, changed: int) -> Entry | None:
    return read(path)
