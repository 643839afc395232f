"""Tells a cache that cannot be read from one that is only empty."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .journal import warn_once


@contextlib.contextmanager
def as_miss(cache_dir: Path) -> Iterator[None]:
    """Ends the block at a read that fails, and warns unless the file is simply not there."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        warn_once(_message(f"some or all of {cache_dir}", error))


def why(directories: Iterable[Path], *, with_contents: bool) -> str | None:
    """The first of these directories, or of the things in them, that cannot be read, and why."""
    try:
        for directory in directories:
            _open(directory, is_directory=True, with_contents=with_contents)
    except OSError as error:
        return _message(error.filename, error)
    return None


def _open(path: Path, *, is_directory: bool, with_contents: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not is_directory:
            path.open("rb").close()
            return
        with os.scandir(path) as children:
            for child in children if with_contents else ():
                if child.is_dir() or child.name.endswith((".json", ".cubin", ".so")):
                    _open(Path(child), is_directory=child.is_dir(), with_contents=True)


def _message(what: object, error: OSError) -> str:
    remedy = (
        "run `chmod -R a+rX` on the cache, or fill it as the user who runs the model"
        if isinstance(error, PermissionError)
        else "mend it, or set cutlass_tune_cache_dir to another directory"
    )
    return f"{what} cannot be read ({error.strerror}): {remedy}"
