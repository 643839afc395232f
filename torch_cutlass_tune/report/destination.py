"""Writing the page where the user asked: whole or not at all, and never over other data."""

from __future__ import annotations

import os
from pathlib import Path

from ..system.files import write_atomically

_START = b"<!doctype html"


def refusal(path: Path, source: Path | None) -> str | None:
    """Why the page must not go to ``path``, if so. ``source`` is the file that is reported on."""
    if not path.exists():
        return None
    if not path.is_file():
        return "it is not a regular file"
    if source is not None and source.exists() and path.samefile(source):
        return "it is the export itself"
    if not os.access(path, os.W_OK):
        return "it is read-only"
    # `report --html EXPORT`, with the page's name forgotten, must not cost the export.
    if path.resolve().suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if file.read(len(_START)).lower() not in (b"", _START):
                return "it holds something other than a page"
    return None


def write(path: Path, page: str) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    write_atomically(target, page.encode())
