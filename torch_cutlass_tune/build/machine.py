"""Shares the machine among builds, also those of other processes that use the same cache."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from ..system import locks
from .source import BuildError

_CORE_PATIENCE_S = 120  # then a build starts anyway: a stopped process may hold the locks
_SLOT_PATIENCE_S = 300  # likewise, if there is memory for it
_ROOT = Path("/")
# The limit and the use of memory, under cgroups 2 and 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def cores() -> int:
    return len(_usable_cores())


def core() -> contextlib.AbstractContextManager[bool]:
    """Waits for a core on which no rank of this user compiles, whatever cache each has.

    A fixed share for each rank would leave cores idle, since ranks mostly wait for the same builds.
    """
    names = (f"{platform.node()}-core{index}.lock" for index in _usable_cores())
    return locks.one_of([locks.of_host() / name for name in names], _CORE_PATIENCE_S)


def _usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_memory(root: Path = _ROOT) -> int:
    """The bytes that new processes can take, within any container's or batch job's limit."""
    free = [1024 * _number(root / "proc/meminfo", r"MemAvailable: +(\d+)")]
    groups = re.findall(r"^\d+:(?:memory)?:/(.*)$", _text(root / "proc/self/cgroup"), re.M)
    for mount, limit_file, use_file in _CGROUP_FILES:
        for group in {above for g in groups for above in (Path(g), *Path(g).parents)}:
            directory = root / "sys/fs/cgroup" / mount / group
            if limit := _number(directory / limit_file):
                cached = _number(directory / "memory.stat", r"inactive_file (\d+)")
                free.append(limit - _number(directory / use_file) + cached)
    return min(free)


@functools.cache
def parallel_jobs(job_bytes: int) -> int:
    """How many such jobs fit at once. Measured once, before our own jobs take their share."""
    return max(1, min(cores(), free_memory() // job_bytes))


@contextlib.contextmanager
def slot(cache_dir: Path, job_bytes: int) -> Iterator[None]:
    """Waits for room for one more job. Raises ``BuildError`` if none comes."""
    jobs = parallel_jobs(job_bytes)
    paths = [cache_dir / "locks" / f"{platform.node()}-{i}.lock" for i in range(jobs)]
    # Our own threads queue first, so that they never all give up on the locks and start at once.
    with locks.among_threads((cache_dir, job_bytes), jobs, locks.LONGEST_WAIT_S) as has_turn:
        if not has_turn:
            raise BuildError("the build did not get its turn: earlier builds have not ended")
        with locks.one_of(paths, _SLOT_PATIENCE_S) as has_slot:
            if not has_slot and free_memory() < job_bytes:
                raise BuildError("other processes' builds have left no memory for this one")
            yield


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path, pattern: str = r"(\d+)") -> int:
    found = re.search(pattern, _text(path))
    return int(found[1]) if found else 0
