"""The settings of PyTorch's own CUTLASS backend, as far as they carry over."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ..system.journal import warn_once
from .entries import inductor
from .schema import CAP, SETTINGS, SWIZZLE_VALUES

_GROUPS = ("cutlass", "cuda")  # separate copies until torch 2.16; the first one set wins
_EQUIVALENTS = {CAP: CAP, SWIZZLE_VALUES: "cutlass_max_profiling_swizzle_options"}
ALLOW_REGEX = "cutlass_op_allowlist_regex"
DENY_REGEX = "cutlass_op_denylist_regex"


def _copies(key: str) -> Iterator[tuple[str, Any, Any]]:
    """Name, value and default of each copy of ``key`` that is not just an alias."""
    for group in _GROUPS:
        name = f"{group}.{key}"
        entry = inductor._config.get(name)
        if entry is not None and entry.alias is None:
            yield name, getattr(inductor, name), entry.default


def _changed(key: str) -> Iterator[tuple[str, Any]]:
    # Merely reading a list marks it as set, so compare values.
    return ((name, value) for name, value, default in _copies(key) if value != default)


def effective(name: str) -> Any:
    """Our setting, or its in-tree equivalent if only that one was changed."""
    setting = SETTINGS[name]
    value = setting.check(getattr(inductor, name))
    if (list(value) if isinstance(value, tuple) else value) == setting.default:
        for their_name, theirs in _changed(_EQUIVALENTS[name]):
            return setting.check(theirs, their_name)
    return value


def regex(key: str) -> str | None:
    # torch makes the environment's pattern the default, so a default counts too.
    for name, pattern in (*_changed(key), *((name, value) for name, value, _ in _copies(key))):
        if not pattern:
            return None
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(f"{name} must be a regular expression; got {pattern!r}") from error
        return str(pattern)
    return None


def warn_of_ignored_keys() -> None:
    honoured = {*_EQUIVALENTS.values(), ALLOW_REGEX, DENY_REGEX}
    for full_name in inductor._config:
        group, _, key = full_name.partition(".")
        if group == "cutlass" and key not in honoured:
            for name, _ in _changed(key):
                warn_once(
                    f"torch._inductor.config.{name} belongs to PyTorch's in-tree CUTLASS backend, "
                    "and has no effect on torch_cutlass_tune"
                )
