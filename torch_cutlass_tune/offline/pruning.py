"""Finds what in the cache is of no more use."""

from __future__ import annotations

import contextlib
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from .. import store
from ..build import cache
from ..files import PARTIAL
from ..store import bundle
from ..store.entry import LaterFormatError, parse

_OURS = re.compile(r"[0-9a-f]{32}(-cuda[0-9]+-[0-9a-f]{32})?\.(cubin|so|json|lock)")
_ABANDONED_S = 3600  # a write that has taken this long will not end


@dataclass
class Waste:
    decisions: list[Path] = field(default_factory=list)
    binaries: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    """The binaries' reports and locks, and what killed writers have left."""

    @property
    def paths(self) -> list[Path]:
        return [*self.decisions, *self.binaries, *self.others]


def find(cache_dir: Path, max_age_s: float, *, unused_binaries: bool) -> Waste:
    """Only files that we have named, and none of a later release."""
    waste, now = Waste(), time.time()
    needed: set[str] = set()
    for path in (path for path in store.files(cache_dir) if _OURS.fullmatch(path.name)):
        try:
            entry = parse(path.read_bytes())
            if bundle.is_current(entry) and now - path.stat().st_mtime < max_age_s:
                needed.update(map(cache.source_key, bundle.sources(entry)))
                continue
        except (LaterFormatError, OSError):
            unused_binaries = False  # there is no telling which it needs
            continue
        except ValueError:
            pass
        waste.decisions.append(path)

    for path in sorted(cache.directory(cache_dir).glob("*")) if unused_binaries else ():
        if _OURS.fullmatch(path.name) and path.name[:32] not in needed:
            (waste.binaries if path.suffix in (".cubin", ".so") else waste.others).append(path)
    for pattern in (f"binaries/*{PARTIAL}", f"decisions/*/*{PARTIAL}"):
        for path in cache_dir.glob(pattern):
            with contextlib.suppress(OSError):
                if now - path.stat().st_mtime > _ABANDONED_S:
                    waste.others.append(path)
    return waste


def remove(waste: Waste) -> None:
    """Raises ``OSError`` for the first file that cannot be removed."""
    for path in waste.paths:
        path.unlink(missing_ok=True)
    for directory in {path.parent for path in waste.decisions}:
        with contextlib.suppress(OSError):  # it holds other entries
            directory.rmdir()
