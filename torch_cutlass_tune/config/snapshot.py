"""Freezes the configuration of this moment into a ``Settings``."""

from __future__ import annotations

import os
from pathlib import Path

from ..build import machine
from ..settings import Search, Settings
from . import in_tree
from .entries import inductor
from .schema import CACHE_DIR, CAP, ENABLED, FAMILY_NAMES, SETTINGS, SWIZZLE_VALUES


def is_enabled() -> bool:
    return bool(SETTINGS[ENABLED].check(inductor.cutlass_tune_enabled))


def current_settings() -> Settings:
    """Raises ``ValueError`` for a value that got past the checks, such as an edited list."""
    in_tree.warn_of_ignored_keys()
    cache_dir = SETTINGS[CACHE_DIR].check(inductor.cutlass_tune_cache_dir)
    families = SETTINGS[FAMILY_NAMES].check(inductor.cutlass_tune_families)
    return Settings(
        Search(
            cap=in_tree.effective(CAP),
            swizzles=tuple(sorted(set(in_tree.effective(SWIZZLE_VALUES)))),
            allow_regex=in_tree.regex(in_tree.ALLOW_REGEX),
            deny_regex=in_tree.regex(in_tree.DENY_REGEX),
            families=families and tuple(sorted(set(families))),
        ),
        cache_dir=Path(os.path.abspath(os.path.expanduser(cache_dir))),
        build_jobs=max(1, inductor.compile_threads or machine.cores()),
        use_store=bool(inductor.autotune_local_cache and not inductor.force_disable_caches),
    )
