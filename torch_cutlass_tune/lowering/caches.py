"""A compile's settings: ours, as a fresh cache, C++ and deterministic mode narrow them."""

from __future__ import annotations

import traceback
from dataclasses import replace

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ..config.snapshot import current_settings
from ..core.problem import ELEMENT_BYTES
from ..core.settings import Settings
from .cpp.limits import for_cpp


class _FreshCacheWatch:
    """``fresh_cache()`` clears the registered caches, and then points Inductor at a new directory.

    On leaving it points Inductor back, and clears them again.
    """

    def __init__(self) -> None:
        self.usual_dir: str | None = None

    def cache_clear(self) -> None:
        # The load of an unpacked artifact clears them too, but after it has moved the directory.
        if traceback.extract_stack(limit=3)[0].name != "temporary_cache_dir":
            self.usual_dir = self.usual_dir or cache_dir()

    def is_fresh(self) -> bool:
        return self.usual_dir not in (None, cache_dir())


fresh_cache_watch = _FreshCacheWatch()


def set_usual_dir(directory: str) -> None:
    """For a block that was entered before we watched."""
    fresh_cache_watch.usual_dir = directory


def compile_settings() -> Settings:
    settings = current_settings()
    if fresh_cache_watch.is_fresh():
        settings = replace(settings, use_store=False)
    if config.cpp_wrapper:
        settings = replace(settings, search=for_cpp(settings.search))
    is_invariant = getattr(config, "batch_invariant", False)  # from torch 2.14
    if not (is_invariant or config.deterministic or torch.are_deterministic_algorithms_enabled()):
        return settings
    # A split of K suits some batch sizes and not others, so with it a row's bits would vary.
    unsplit = tuple(ELEMENT_BYTES) if is_invariant else settings.search.unsplit_dtypes
    search = replace(settings.search, level=0, unsplit_dtypes=unsplit)
    return replace(settings, search=search, deterministic=True)
