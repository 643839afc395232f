"""Writing files whole, above all into the cache directory."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import tempfile
from pathlib import Path

from .journal import warn_once

PARTIAL = ".partial"

_REMEDY = "set cutlass_tune_cache_dir to a writable directory"


def digest(value: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A reader sees the old file or the new one. ``mode`` is narrowed by the umask."""
    partial = path.with_name(f"{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_to_cache(cache_dir: Path, path: Path, content: bytes) -> bool:
    """Whether it was written. A cache that cannot be written costs only a warning."""
    try:
        make_private_directory(path.parent)
        write_atomically(path, content, 0o600)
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


def make_private_directory(path: Path) -> None:
    # The cache holds code that gets loaded. mkdir(parents=True) would leave the parents open.
    if not path.is_dir():
        make_private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
