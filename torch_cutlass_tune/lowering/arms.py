"""The pieces of Inductor that a benchmark needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._inductor import list_mode_options
from torch._inductor.utils import fresh_cache

from .hooks import install


def max_autotune_options() -> dict[str, Any]:
    """``mode="max-autotune"`` as options, less the CUDA graphs that the timer makes itself."""
    return dict(list_mode_options("max-autotune-no-cudagraphs"))


@contextlib.contextmanager
def nothing_tuned_yet() -> Iterator[None]:
    """Hide Inductor's caches and our stored decisions. Our binaries stay."""
    install()
    with fresh_cache():
        yield
