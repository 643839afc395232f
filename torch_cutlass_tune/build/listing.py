"""The names in a large directory, which is listed again only when it has changed."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

# A change that follows another within one tick of the file system's clock leaves the directory's
# times as they are. So we list after a usual tick, and once more after the longest.
_USUAL_TICK_S = 0.02
_LONGEST_TICK_S = 2


@dataclass(frozen=True)
class _Listing:
    version: tuple[int, ...]
    names: tuple[str, ...]
    expires: float


_listings: dict[Path, _Listing] = {}


def names_in(directory: Path) -> tuple[str, ...]:
    """Sorted. Raises ``OSError``."""
    status = directory.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    last = _listings.get(directory)
    if last is None or last.version != version:
        time.sleep(_USUAL_TICK_S)
        expires = time.monotonic() + _LONGEST_TICK_S
    elif time.monotonic() >= last.expires:
        expires = math.inf
    else:
        return last.names
    names = tuple(sorted(os.listdir(directory)))
    _listings[directory] = _Listing(version, names, expires)
    return names
