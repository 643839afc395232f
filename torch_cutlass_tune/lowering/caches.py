"""Keeps our reuse of decisions in step with Inductor's own caches."""

from __future__ import annotations

from dataclasses import replace

from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import clear_on_fresh_cache

from ..config.snapshot import current_settings
from ..settings import Settings


class _FreshCacheWatch:
    """``fresh_cache()`` clears the registered caches, and then points Inductor at a new directory.

    On leaving it points Inductor back, and clears them again.
    """

    def __init__(self) -> None:
        self.usual_dir: str | None = None

    def cache_clear(self) -> None:
        self.usual_dir = self.usual_dir or cache_dir()

    def is_fresh(self) -> bool:
        return self.usual_dir not in (None, cache_dir())


_watch = _FreshCacheWatch()


def watch_for_fresh_cache() -> None:
    clear_on_fresh_cache(_watch)


def set_usual_dir(directory: str) -> None:
    """For a block that was entered before we watched."""
    _watch.usual_dir = directory


def compile_settings() -> Settings:
    settings = current_settings()
    return replace(settings, use_store=False) if _watch.is_fresh() else settings
