"""Finds the files in the cache that no one can use, and those that the user asks to remove."""

from __future__ import annotations

import contextlib
import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..build import cache
from ..build.source import Source
from ..store import Entry, bundle
from ..system.files import PARTIAL
from . import inventory
from .inventory import LeftOut

BINARY_SUFFIXES = (".cubin", ".so")

_OURS = re.compile(r"[0-9a-f]{32}(-cuda[0-9]+-[0-9a-f]{32})?\.(cubin|so|json|lock)")
_ABANDONED_S = 3600  # a write that has taken this long will not end
_REPORT_FORMAT = 1  # of the JSON beside a binary; a later release's cannot be checked here


@dataclass
class Waste:
    decisions: list[Path] = field(default_factory=list)
    binaries: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    """The binaries' reports and locks, and what killed writers have left."""
    unread: list[LeftOut] = field(default_factory=list)
    """Decisions that another release or user may need. They stay, and so do all sound binaries."""

    @property
    def paths(self) -> list[Path]:
        return [*self.decisions, *self.binaries, *self.others]


def find(
    cache_dir: Path,
    max_age_s: float = math.inf,
    *,
    other_releases: bool = False,
    binaries: bool | None = None,
) -> Waste:
    """Only files that we have named.

    By default the binaries that go are the damaged ones, and those that only decisions older than
    ``max_age_s`` need. ``binaries=True`` adds all that no remaining decision needs, and ``False``
    keeps every one.
    """
    waste, now, found = Waste(), time.time(), inventory.of_decisions(cache_dir)
    for file in found.left_out:
        if file.kind != "damaged":
            waste.unread.append(file)
        elif _OURS.fullmatch(Path(file.file).name):
            waste.decisions.append(Path(file.file))

    kept, removed = [], []
    for one in found.stored:
        is_unwanted = now - one.written >= max_age_s or (
            other_releases and not bundle.is_current(one.entry)
        )
        if is_unwanted and _OURS.fullmatch(one.path.name):
            waste.decisions.append(one.path)
            removed.append(one.entry)
        else:
            kept.append(one.entry)

    if binaries is not False:
        needed, freed = _source_keys(kept), _source_keys(filter(bundle.is_current, removed))
        for stem, files in _by_binary(cache_dir).items():
            key = stem[:32]
            if not waste.unread and key not in needed and (binaries or key in freed):
                going = list(files)
            elif _is_damaged(files, now):
                going = [path for path in files if path.suffix != ".lock"]  # a rebuild may hold it
            else:
                continue
            for path in going:
                (waste.binaries if path.suffix in BINARY_SUFFIXES else waste.others).append(path)

    for directory in (cache.directory(cache_dir), *inventory.files_in(cache_dir / "decisions")):
        for path, status in inventory.files_in(directory).items():
            if path.suffix == PARTIAL and now - status.st_mtime > _ABANDONED_S:
                waste.others.append(path)
    return waste


def remove(waste: Waste) -> None:
    """Raises ``OSError`` for the first file that cannot be removed."""
    for path in waste.paths:
        path.unlink(missing_ok=True)
    for directory in {path.parent for path in waste.decisions}:
        with contextlib.suppress(OSError):  # it holds other entries
            directory.rmdir()


def _source_keys(entries: Iterable[Entry]) -> set[str]:
    """Of the binaries that this release would serve these with."""
    sources: set[Source] = set()
    for entry in entries:
        with contextlib.suppress(ValueError):  # another release's kernel, which this one lacks
            sources.update(bundle.sources(entry))
    return set(map(cache.source_key, sources))


def _by_binary(cache_dir: Path) -> dict[str, dict[Path, float]]:
    """Each binary with its report and its lock, and when each of them was written."""
    groups: dict[str, dict[Path, float]] = defaultdict(dict)
    for path, status in inventory.files_in(cache.directory(cache_dir)).items():
        if _OURS.fullmatch(path.name):
            groups[path.stem][path] = status.st_mtime
    return groups


def _is_damaged(files: dict[Path, float], now: float) -> bool:
    """Not if it is merely unreadable for this user, or is being written."""
    binary = next((path for path in files if path.suffix in BINARY_SUFFIXES), None)
    report = next((path for path in files if path.suffix == ".json"), None)
    if report is None:  # it is written after the binary
        return binary is not None and now - files[binary] > _ABANDONED_S
    try:
        fields = json.loads(report.read_bytes())
        if fields.get("format", 0) > _REPORT_FORMAT or "rejected" in fields:
            return False
        if binary is None:
            return now - files[report] > _ABANDONED_S
        with binary.open("rb"):
            return cache.load(binary) is None
    except OSError:
        return False
    except (ValueError, AttributeError, TypeError, RecursionError):
        return True
