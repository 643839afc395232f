"""Lists the cache for the commands, while other processes may be adding and removing files."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..store import Entry, bundle
from ..store.entry import LaterFormatError, parse


@dataclass(frozen=True)
class Stored:
    path: Path
    entry: Entry
    written: float


@dataclass(frozen=True)
class LeftOut:
    """A decision that this release cannot read, or a directory of decisions."""

    file: str
    kind: Literal["damaged", "later format", "unreadable"]
    cause: str


@dataclass
class Inventory:
    stored: list[Stored] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [one.entry for one in self.stored]


def of_decisions(cache_dir: Path) -> Inventory:
    """Every decision is in one of the two lists, unless it was removed meanwhile."""
    found = Inventory()
    for directory in _children(cache_dir / "decisions", found):
        for path in _children(directory, found):
            if path.suffix == ".json":
                _add(path, found)
    return found


def files_in(directory: Path) -> dict[Path, os.stat_result]:
    """Those that can be seen, by name."""
    found = {}
    for path in _children(directory, Inventory()):
        try:
            found[path] = path.stat()
        except OSError:
            continue
    return found


def _children(directory: Path, found: Inventory) -> list[Path]:
    try:
        return [directory / name for name in sorted(os.listdir(directory))]
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        found.left_out.append(LeftOut(str(directory), "unreadable", str(error.strerror)))
    return []


def _add(path: Path, found: Inventory) -> None:
    try:
        written, entry = path.stat().st_mtime, parse(path.read_bytes())
        if bundle.is_current(entry):
            list(bundle.sources(entry))  # raises for a name that spells no kernel
    except OSError as error:
        if not isinstance(error, FileNotFoundError) or os.path.islink(path):
            found.left_out.append(LeftOut(str(path), "unreadable", str(error.strerror)))
    except LaterFormatError as error:
        found.left_out.append(LeftOut(str(path), "later format", str(error)))
    except ValueError as error:
        found.left_out.append(LeftOut(str(path), "damaged", str(error)))
    else:
        found.stored.append(Stored(path, entry, written))
