"""The pieces of Inductor that a benchmark needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._inductor import aoti_compile_and_package, aoti_load_package, config, list_mode_options
from torch._inductor.utils import fresh_cache

from ..config.snapshot import current_settings
from ..tuning.misses import MissError
from . import install


def max_autotune_options() -> dict[str, Any]:
    """``mode="max-autotune"`` as options, less the CUDA graphs that the timer makes itself."""
    return dict(list_mode_options("max-autotune-no-cudagraphs"))


def exported(program: Any, path: str, options: dict[str, Any]) -> Any:
    """AOTInductor's package of it, loaded such that a CUDA graph can capture its calls."""
    aoti_compile_and_package(program, package_path=path, inductor_configs=dict(options))
    return aoti_load_package(path, run_single_threaded=True)


@contextlib.contextmanager
def nothing_tuned_yet() -> Iterator[None]:
    """Hide Inductor's caches and our stored decisions. Our binaries stay.

    Under settings that tune nothing, the stored decisions are what there is to measure.
    """
    if fault := install():
        raise RuntimeError(f"nothing can be tuned, because {fault}")
    is_tuning = current_settings().why_not_tuning is None
    with fresh_cache() if is_tuning else config.patch(fx_graph_cache=False):
        yield


@contextlib.contextmanager
def plain_misses() -> Iterator[None]:
    """Takes a ``MissError`` out of the wrapping that Inductor gives it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, MissError):
            cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise MissError(str(cause)) from None
