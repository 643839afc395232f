"""Who may read and write the files that we make."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path

import platformdirs

PRIVATE = 0o700
_SHARED = 0o755  # the cache holds code that gets loaded, so only its owner ever writes


def _default_cache_dir() -> Path:
    try:
        return platformdirs.user_cache_path("torch_cutlass_tune").absolute()
    except RuntimeError:  # a user without a home directory must still be able to import us
        return Path(".cache", "torch_cutlass_tune").absolute()


DEFAULT_CACHE_DIR = _default_cache_dir()


def directory_mode(directory: Path) -> int:
    """The default cache is private. One that the user named is as readable as the umask allows."""
    return PRIVATE if directory.is_relative_to(DEFAULT_CACHE_DIR) else _SHARED


def file_mode(mode_of_directory: int) -> int:
    return mode_of_directory & 0o666


def make_directory(path: Path, mode: int) -> None:
    """With any missing parents, to which ``mkdir(parents=True)`` would not apply the mode."""
    if not path.is_dir():
        make_directory(path.parent, mode)
        path.mkdir(mode, exist_ok=True)


def copy(original: Path, replacement: Path) -> None:
    """Gives a private file the owner, group, mode and ACL of another, as far as we are allowed."""
    old, new = original.stat(), replacement.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        with contextlib.suppress(OSError):
            os.chown(replacement, -1, old.st_gid)
            os.chown(replacement, old.st_uid, -1)  # only root may
    with contextlib.suppress(OSError):  # some file systems have no modes
        if replacement.stat().st_gid == old.st_gid:
            shutil.copystat(original, replacement)
        else:  # another group gets no more than everyone had
            mode = stat.S_IMODE(old.st_mode)
            replacement.chmod(mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))
