"""Binaries on disk, named by everything that went into them."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from ..files import digest, write_to_cache
from ..journal import warn_once
from . import nvcc, nvrtc
from .nvcc_toolchain import Nvcc, fits_driver
from .source import Binary, Source
from .toolchain import Toolchain

_FORMAT = 1


def binary_path(cache_dir: Path, source: Source, toolchain: Toolchain | Nvcc) -> Path:
    if isinstance(toolchain, Nvcc):
        name = f"{_library_key(source)}-cuda{toolchain.release[0]}-{digest(toolchain.version)}.so"
    else:
        name = f"{digest([*_contents(source), nvrtc.OPTIONS, toolchain.version])}.cubin"
    return cache_dir / "binaries" / name


def built_elsewhere(cache_dir: Path, source: Source) -> Binary | None:
    """A library of this source from any nvcc that fits the driver, for a machine without one."""
    pattern = re.compile(rf"{_library_key(source)}-cuda(\d+)-")
    for name in reversed(libraries(cache_dir)):
        found = pattern.match(name)
        if found and fits_driver(int(found[1])) and (binary := load(cache_dir / "binaries" / name)):
            return binary
    return None


def libraries(cache_dir: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(cache_dir / "binaries") if name.endswith(".so"))
    except PermissionError:
        warn_once(
            f"{cache_dir} cannot be read: fill it as the user who runs the model, or chown it"
        )
    except OSError:
        pass
    return []


def load(path: Path) -> Binary | None:
    """The binary at ``path``, unless it is missing or damaged."""
    try:
        code = path.read_bytes()
        entry = json.loads(path.with_suffix(".json").read_bytes())
        if entry["sha256"] != hashlib.sha256(code).hexdigest():
            return None
        return Binary(code, **entry["report"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(path: Path, source: Source, binary: Binary) -> None:
    report = asdict(binary)
    checksum = hashlib.sha256(report.pop("code")).hexdigest()
    write_to_cache(path.parent.parent, path, binary.code)
    _save_entry(path, source, sha256=checksum, report=report)


def rejection(path: Path) -> str | None:
    """Why an earlier build of the binary at ``path`` was rejected, if it was."""
    try:
        return str(json.loads(path.with_suffix(".json").read_bytes())["rejected"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save_rejection(path: Path, source: Source, reason: str) -> None:
    _save_entry(path, source, rejected=reason)


def _save_entry(path: Path, source: Source, **fields: object) -> None:
    entry = json.dumps({"format": _FORMAT, "symbol": source.symbol, **fields}, indent=1)
    write_to_cache(path.parent.parent, path.with_suffix(".json"), entry.encode())


def _library_key(source: Source) -> str:
    return digest([*_contents(source), nvcc.OPTIONS])


def _contents(source: Source) -> list[object]:
    headers = _headers_digest(source.include_dir, _includes(source.text))
    return [_FORMAT, source.text, source.arch, headers]


def _includes(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r'^#include "(\w+\.cuh)"', text, re.M))


@functools.cache
def _headers_digest(directory: Path, names: tuple[str, ...]) -> str:
    texts: dict[str, str] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in texts:
            texts[name] = (directory / name).read_text("utf-8")
            waiting += _includes(texts[name])
    return digest(texts)
