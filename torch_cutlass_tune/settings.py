"""The frozen view of the configuration that the layers below ``config`` are handed."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Search:
    """The settings that decide which candidates are timed."""

    cap: int | None = None
    swizzles: tuple[int, ...] = (2,)
    allow_regex: str | None = None
    deny_regex: str | None = None
    families: tuple[str, ...] | None = None
    """``None`` leaves it to the GPU's architecture."""


@dataclass(frozen=True)
class Settings:
    search: Search
    cache_dir: Path
    build_jobs: int
    use_store: bool = True
    """Whether decisions are read from and written to disk."""
