"""The settings. Each is one value, here and on ``torch._inductor.config`` alike.

Assign them, use ``patch``, pass them in ``torch.compile(options=...)``, set
``TORCHINDUCTOR_<NAME>``, or apply a preset. docs/configuration.md describes them.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable
from typing import Any

from ..system.journal import warn_once
from . import entries, presets, spelling
from .schema import ALWAYS, ENABLED, SETTINGS

cutlass_max_profiling_configs: int | None
cutlass_swizzle_values: list[int]
cutlass_tune_families: list[str] | None
cutlass_tune_level: int
cutlass_tune_basin_probes: bool
cutlass_tune_max_refine_iters: int
cutlass_tune_runoff: bool
cutlass_tune_time_limit_s: float | None
cutlass_tune_total_time_limit_s: float | None
cutlass_tune_stock_fallback: bool
cutlass_tune_fuse_epilogues: bool | str
cutlass_tune_on_miss: str
cutlass_tune_dynamic_buckets: list[int]
cutlass_tune_always: bool
cutlass_tune_record_file: str | os.PathLike[str] | None
cutlass_tune_enabled: bool
cutlass_tune_cache_dir: str | os.PathLike[str]


def patch(*args: Any, **changes: Any) -> Any:
    """Change settings for a block or a decorated function, as Inductor's ``config.patch`` does."""
    return entries.inductor.patch(*args, **changes)


def _enable(always: bool | None) -> None:
    if always is not None:
        SETTINGS[ALWAYS].check(always, "always")
    spelling.warn_of_misspelt_variables()  # first, since a later check may raise
    presets.check_environment()
    for setting in SETTINGS.values():
        setting.check(getattr(entries.inductor, setting.name))
    if always is not None:
        entries.set_default(ALWAYS, always)
        if bool(entries.inductor.cutlass_tune_always) != always:
            warn_once(f"enable(always={always}) changes nothing, because you have set {ALWAYS}")
    switch = SETTINGS[ENABLED]
    for callback in entries.when_enabled:
        callback()
    entries.set_default(ENABLED, switch.initial() if switch.text_in_environment else True)
    if not entries.inductor.cutlass_tune_enabled:
        cause = ENABLED if entries.is_assigned(ENABLED) else switch.variable
        warn_once(f"enable() leaves the backend off, because {cause} turns it off")


def _disable() -> None:
    entries.set_default(ENABLED, False)
    entries.set_default(ALWAYS, SETTINGS[ALWAYS].initial())
    if entries.inductor.cutlass_tune_enabled:
        entries.unassign(ENABLED)


def _call_when_enabled(callback: Callable[[], object]) -> None:
    entries.when_enabled.append(callback)
    if entries.inductor.cutlass_tune_enabled:
        callback()


class _Forwarding(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise _no_such_setting(name)
        return SETTINGS[name].check(getattr(entries.inductor, name))

    def __setattr__(self, name: str, value: object) -> None:
        if name in SETTINGS:
            setattr(entries.inductor, name, value)
        elif name.startswith("_") or isinstance(value, types.ModuleType):
            super().__setattr__(name, value)
        else:
            raise _no_such_setting(name)

    def __delattr__(self, name: str) -> None:  # unittest.mock deletes, then assigns
        if name in SETTINGS:
            delattr(entries.inductor, name)
        else:
            super().__delattr__(name)


def _no_such_setting(name: str) -> AttributeError:
    return AttributeError(f"there is no setting {name!r}; the settings are {', '.join(SETTINGS)}")


_call_when_enabled(spelling.warn_of_misspelt_variables)
sys.modules[__name__].__class__ = _Forwarding
