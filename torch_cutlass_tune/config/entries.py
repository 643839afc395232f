"""Makes our settings entries of ``torch._inductor.config``, which is their only home."""

from __future__ import annotations

import contextvars
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch._inductor import config as _module
from torch.utils._config_module import _UNSET_SENTINEL, ContextDecorator, _Config, _ConfigEntry

from .schema import ALWAYS, BUILD_JOBS, CACHE_DIR, ENABLED, SETTINGS

FINGERPRINT = "_cutlass_tune_fingerprint"
"""Holds the hash of our code, so that it enters Inductor's cache keys."""

inductor: Any = _module
when_enabled: list[Callable[[], object]] = []
"""Called whenever ``cutlass_tune_enabled`` is about to be set, by any route."""

_Stock: Any = type(inductor)


def assignment(name: str) -> Any:
    """The assigned value, or torch's mark for none. ``assign`` takes either."""
    override = inductor._config[name].user_override
    is_per_thread = isinstance(override, contextvars.ContextVar)  # from torch 2.13
    return override.get() if is_per_thread else override


def is_assigned(name: str) -> bool:
    return assignment(name) is not _UNSET_SENTINEL


def assign(name: str, value: Any) -> None:
    """Without any check."""
    _Stock.__setattr__(inductor, name, value)


def unassign(name: str) -> None:
    assign(name, _UNSET_SENTINEL)


def set_default(name: str, value: Any) -> None:
    """Unlike an assignment, a default is seen by every thread in every torch."""
    inductor._config[name].default = value


def _admit(name: str, value: Any) -> None:
    # Leaving a patch assigns the earlier value, which may be "unset" or the default.
    if name in SETTINGS and value is not _UNSET_SENTINEL:
        if value is not inductor._config[name].default:
            SETTINGS[name].check(value)
        if name == ENABLED and value is True:
            for callback in when_enabled:
                callback()


class _SwitchPatch(ContextDecorator):
    """A patch of what ``enable`` sets. Before 2.16 torch would leave it looking like the user's."""

    def __init__(self, patch: Any, names: set[str]) -> None:
        self.changes = patch.changes
        self._patch, self._names = patch, names
        self._unassigned: list[list[str]] = []

    def __enter__(self) -> None:
        unassigned = [name for name in self._names if not is_assigned(name)]
        self._patch.__enter__()
        self._unassigned.append(unassigned)

    def __exit__(self, *error: Any) -> None:
        self._patch.__exit__(*error)
        for name in self._unassigned.pop():
            unassign(name)


class _ImportingName(str):
    """A setting's name that imports this package into whichever process unpickles it."""


class _Checked(_Stock):
    """Inductor's config module, refusing a bad value of ours where it is written."""

    def __setattr__(self, name: str, value: object) -> None:
        _admit(name, value)
        super().__setattr__(name, value)

    def patch(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and args[0] in SETTINGS:  # torch reads a value of None as no value
            args = ({args[0]: args[1]},)
        patch = super().patch(*args, **kwargs)
        # Before anything is written: a patch that fails halfway is never undone.
        for name, value in patch.changes.items():
            _admit(name, value)
        switches = {ENABLED, ALWAYS} & patch.changes.keys()
        return _SwitchPatch(patch, switches) if switches else patch

    def save_config_portable(self, *, ignore_private_configs: bool = True, **kwargs: Any) -> Any:
        saved = super().save_config_portable(
            ignore_private_configs=ignore_private_configs, **kwargs
        )
        if not ignore_private_configs:  # a cache key
            return saved
        # This form is sent to a compile subprocess, which fails on a name that it does not know.
        ours = {_ImportingName(name): saved[name] for name in SETTINGS if name in saved}
        stock = {name: value for name, value in saved.items() if name not in SETTINGS}
        return stock | ours if self.cutlass_tune_enabled else stock

    def _get_dict(self, *args: Any, **kwargs: Any) -> Any:
        # From 2.13 this snapshot is memoised per thread, and misses new entries, changed
        # defaults and lists edited in place. A stale one would serve a stale graph.
        if hasattr(_Stock, "_mark_get_dict_dirty"):
            for name in (*SETTINGS, FINGERPRINT):
                self._mark_get_dict_dirty(name)
        return super()._get_dict(*args, **kwargs)


def _add_entry(name: str, default: Any) -> None:
    # With `object`, torch.compile(options=...) leaves the checking, and the message, to us.
    entry_type: Any = _ConfigEntry
    declared: Any = _Config(default=default, value_type=object)
    named = "name" in inspect.signature(entry_type.__init__).parameters
    inductor._config[name] = entry_type(declared, name) if named else entry_type(declared)


def _install() -> None:
    for setting in SETTINGS.values():
        _add_entry(setting.name, setting.initial())
    _add_entry(FINGERPRINT, "")
    ignored = "_cache_config_ignore_prefix"
    set_default(ignored, [*inductor._config[ignored].default, CACHE_DIR, BUILD_JOBS])
    if is_assigned(ignored):  # reading a list copies it
        setattr(inductor, ignored, [*getattr(inductor, ignored), CACHE_DIR, BUILD_JOBS])
    types.ModuleType.__setattr__(inductor, "__class__", _Checked)


_install()
