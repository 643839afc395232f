"""Writing files whole, above all into the cache directory."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from . import permissions
from .journal import warn_once

PARTIAL = ".partial"

_REMEDY = "set cutlass_tune_cache_dir to a writable directory"


def digest(value: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A reader sees the old file or the new one, and both have the same permissions.

    ``mode``, narrowed by the umask, is for a file that is not there yet.
    """
    replaces = path.exists()
    with _replacing(path, 0o600 if replaces else mode) as file:
        if replaces:
            permissions.copy(path, Path(file.name))
        file.write(content)


def write_to_cache(cache_dir: Path, path: Path, content: bytes) -> bool:
    """Whether it was written. A cache that cannot be written costs only a warning."""
    mode = permissions.directory_mode(cache_dir)
    try:
        permissions.make_directory(path.parent, mode)
        with _replacing(path, permissions.file_mode(mode)) as file:
            file.write(content)
    except OSError as error:
        warn_once(
            f"cannot write to {cache_dir} ({error.strerror}), so the next process will repeat "
            f"this work; {_REMEDY}"
        )
        return False
    return True


def why_unwritable(cache_dir: Path) -> str | None:
    """The trouble and its remedy, unless the directory can be written or made."""
    nearest = next(path for path in (cache_dir, *cache_dir.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            return None
    except OSError as error:
        return f"cannot write to {cache_dir} ({error.strerror}): {_REMEDY}"


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A new file, which takes the place of ``path`` if the block ends well."""
    partial = path.with_name(f"{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
