"""Binaries on disk, named by everything that went into them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path

from ..system import unreadable
from ..system.files import digest, write_to_cache
from . import listing, nvcc, nvrtc
from .nvcc_toolchain import Nvcc, fits_driver
from .source import Binary, Compiler, Source, without_comments
from .toolchain import Toolchain

NAME = re.compile(
    r"(?P<source>[0-9a-f]{32})-cuda(?P<major>[0-9]{1,3})-(?P<mark>[0-9a-f]{32})\.(cubin|so)"
)

_FORMAT = 1
_DAMAGE = (ValueError, KeyError, TypeError)
_SUFFIXES: dict[Compiler, str] = {"nvrtc": ".cubin", "nvcc": ".so"}


def directory(cache_dir: Path) -> Path:
    return cache_dir / "binaries"


def marks(versions: str) -> str:
    """What stands for these toolchains in the names of their binaries."""
    return " ".join(map(digest, versions.split("; ")))


def binary_path(cache_dir: Path, source: Source, toolchain: Toolchain | Nvcc) -> Path:
    major, _ = toolchain.release if isinstance(toolchain, Nvcc) else toolchain.nvrtc
    name = f"{source_key(source)}-cuda{major}-{digest(toolchain.version)}"
    return directory(cache_dir) / f"{name}{_SUFFIXES[source.compiler]}"


def built_elsewhere(
    cache_dir: Path, source: Source, among: str | None = None
) -> tuple[Path, Binary] | None:
    """A binary of this source that fits the driver, from a toolchain ``among`` these marks.

    Without marks, a library from any nvcc: an image is filled with those, and runs without one.
    """
    if among is None and source.compiler != "nvcc":
        return None
    key, present = source_key(source), _listing(cache_dir)
    first, end = (bisect.bisect(present, bound) for bound in (key, f"{key}~"))
    for name in reversed(present[first:end]):
        found = name.endswith(_SUFFIXES[source.compiler]) and NAME.fullmatch(name)
        if found and (among is None or found["mark"] in among) and fits_driver(int(found["major"])):
            path = directory(cache_dir) / name
            if binary := load(path):
                return path, binary
    return None


def names(cache_dir: Path, compiler: Compiler) -> list[str]:
    return [name for name in _listing(cache_dir) if name.endswith(_SUFFIXES[compiler])]


def _listing(cache_dir: Path) -> tuple[str, ...]:
    with unreadable.as_miss(cache_dir):
        return listing.names_in(directory(cache_dir))
    return ()


def load(path: Path) -> Binary | None:
    """The binary at ``path``, unless it is missing, unreadable or damaged."""
    with unreadable.as_miss(path.parent.parent), contextlib.suppress(*_DAMAGE):
        code = path.read_bytes()
        entry = json.loads(path.with_suffix(".json").read_bytes())
        if entry["sha256"] == hashlib.sha256(code).hexdigest():
            return Binary(code, **entry["report"])
    return None


def save(path: Path, symbol: str, binary: Binary) -> None:
    report = asdict(binary)
    checksum = hashlib.sha256(report.pop("code")).hexdigest()
    if write_to_cache(path.parent.parent, path, binary.code):
        _save_entry(path, symbol, sha256=checksum, report=report)


def rejection(path: Path) -> str | None:
    """Why an earlier build of the binary at ``path`` was rejected, if it was."""
    with unreadable.as_miss(path.parent.parent), contextlib.suppress(*_DAMAGE):
        return str(json.loads(path.with_suffix(".json").read_bytes())["rejected"])
    return None


def save_rejection(path: Path, source: Source, reason: str) -> None:
    _save_entry(path, source.symbol, rejected=reason)


def _save_entry(path: Path, symbol: str, **fields: object) -> None:
    entry = json.dumps({"format": _FORMAT, "symbol": symbol, **fields}, indent=1)
    write_to_cache(path.parent.parent, path.with_suffix(".json"), entry.encode())


def source_key(source: Source) -> str:
    headers = _headers_digest(source.include_dir, _includes(source.text))
    options = nvcc.OPTIONS if source.compiler == "nvcc" else nvrtc.OPTIONS
    return digest([_FORMAT, source.text, source.arch, headers, options])


def _includes(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r'^#include "([\w/]+\.cuh)"', text, re.M))


@functools.cache
def _headers_digest(directory: Path, names: tuple[str, ...]) -> str:
    texts: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in texts:
            texts[name] = without_comments((directory / name).read_text("utf-8"))
            waiting += _includes(texts[name])
    return digest(texts)
