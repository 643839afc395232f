"""Binaries on disk, named by everything that went into them."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from ..files import digest, write_to_cache
from .nvrtc import OPTIONS
from .source import Binary, Source
from .toolchain import Toolchain

_FORMAT = 1


def binary_path(cache_dir: Path, source: Source, toolchain: Toolchain) -> Path:
    headers = _headers_digest(source.include_dir)
    key = digest([_FORMAT, source.text, source.arch, headers, OPTIONS, toolchain.version])
    return cache_dir / "binaries" / f"{key}.cubin"


def load(path: Path) -> Binary | None:
    """The binary at ``path``, unless it is missing or damaged."""
    try:
        cubin = path.read_bytes()
        entry = json.loads(path.with_suffix(".json").read_bytes())
        if entry["sha256"] != hashlib.sha256(cubin).hexdigest():
            return None
        return Binary(cubin, **entry["report"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(path: Path, source: Source, binary: Binary) -> None:
    report = asdict(binary)
    entry = {
        "format": _FORMAT,
        "symbol": source.symbol,
        "sha256": hashlib.sha256(report.pop("cubin")).hexdigest(),
        "report": report,
    }
    cache_dir = path.parent.parent
    write_to_cache(cache_dir, path, binary.cubin)
    write_to_cache(cache_dir, path.with_suffix(".json"), json.dumps(entry, indent=1).encode())


@functools.cache
def _headers_digest(directory: Path) -> str:
    return digest({path.name: path.read_text("utf-8") for path in directory.glob("*.cuh")})
