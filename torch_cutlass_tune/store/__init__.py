"""Decisions on disk: a directory for each key, and in it a file for each set of conditions."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

from ..system import locks, unreadable
from ..system.files import digest, write_to_cache
from .entry import FORMAT, Conditions, Entry, Key, parse, read

__all__ = ["FORMAT", "Conditions", "Entry", "Key", "read"]

_RECENT = 256  # keys; reading a whole store that has grown for years would take seconds


def load(cache_dir: Path, key: Key, conditions: Conditions) -> Entry | None:
    entry = _read(cache_dir, path_of(cache_dir, key.name, conditions.name))
    return entry if entry and (entry.key, entry.conditions) == (key, conditions) else None


def save(cache_dir: Path, entry: Entry) -> bool:
    """Whether it is there afterwards. A read-only cache that has it already is no fault."""
    if load(cache_dir, entry.key, entry.conditions) == entry:
        return True
    path = path_of(cache_dir, entry.key.name, entry.conditions.name)
    return write_to_cache(cache_dir, path, json.dumps(entry.to_fields(), indent=1).encode())


def path_of(cache_dir: Path, key_name: str, conditions_name: str) -> Path:
    return cache_dir / "decisions" / key_name / f"{conditions_name}.json"


def directory_of(cache_dir: Path, key: Key) -> Path:
    return cache_dir / "decisions" / key.name


def entries(cache_dir: Path, key: Key) -> list[Entry]:
    """Those for one key, under any conditions."""
    return [x for x in _entries_in(cache_dir, directory_of(cache_dir, key)) if x.key == key]


def recent_entries(cache_dir: Path) -> list[Entry]:
    """Those of the keys that were written last."""
    directories = sorted(_listing(cache_dir, cache_dir / "decisions"), key=lambda item: -item[1])
    return [entry for item in directories[:_RECENT] for entry in _read_once(cache_dir, *item)]


def files(cache_dir: Path) -> list[Path]:
    """One for each entry, readable or not."""
    directories = _listing(cache_dir, cache_dir / "decisions")
    return [file for path, _ in directories for file, _ in _listing(cache_dir, path, ".json")]


def all_entries(cache_dir: Path) -> list[Entry]:
    return [entry for path in files(cache_dir) if (entry := _read(cache_dir, path)) is not None]


def why_unreadable(cache_dir: Path, key: Key | None = None) -> str | None:
    """What in the cache cannot be read, with the cause and the remedy. What is absent is no fault.

    Without a key it opens every decision and binary. With one it opens only the directories and
    that key's decisions, which is quick enough for every miss.
    """
    parts = [cache_dir / "decisions", cache_dir / "binaries"]
    files_in = parts if key is None else [directory_of(cache_dir, key)]
    return unreadable.why(parts, with_contents=False) or unreadable.why(
        files_in, with_contents=True
    )


def contents(cache_dir: Path) -> str:
    """Changes when an entry is added or removed."""
    return digest([path.parts[-2:] for path in files(cache_dir)])


def lock(cache_dir: Path, key: Key, patience_s: float) -> contextlib.AbstractContextManager[bool]:
    """Held while a key is tuned, so that processes which start together tune it once."""
    return locks.one_of([cache_dir / "locks" / f"{key.name}.lock"], patience_s)


def _listing(cache_dir: Path, directory: Path, suffix: str = "") -> list[tuple[Path, int]]:
    """The paths that end so, by name, and when each was changed."""
    found = []
    with unreadable.as_miss(cache_dir):
        for name in sorted(os.listdir(directory)):
            with unreadable.as_miss(cache_dir):
                if name.endswith(suffix):
                    found.append((directory / name, (directory / name).stat().st_mtime_ns))
    return found


def _read(cache_dir: Path, path: Path) -> Entry | None:
    """As ``read``, with a warning if the file is there and cannot be opened."""
    with unreadable.as_miss(cache_dir), contextlib.suppress(ValueError):
        return parse(path.read_bytes())
    return None


def _entries_in(cache_dir: Path, directory: Path) -> list[Entry]:
    found = (_read(cache_dir, path) for path, _ in _listing(cache_dir, directory, ".json"))
    return [entry for entry in found if entry is not None]


@functools.lru_cache(maxsize=4 * _RECENT)
def _read_once(cache_dir: Path, directory: Path, changed: int) -> list[Entry]:
    return _entries_in(cache_dir, directory)
