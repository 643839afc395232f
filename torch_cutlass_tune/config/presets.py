"""Presets: the TOML files of configs/, or a user's own. docs/presets.md has the format."""

from __future__ import annotations

import copy
import difflib
import inspect
import os
import tomllib
import unittest
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch.utils._config_module import ContextDecorator

from ..system.documents import decode
from . import entries
from .schema import ALWAYS, BACKENDS, CACHE_DIR, ENABLED, RECORD_FILE, SETTINGS

VARIABLE = "TORCHINDUCTOR_CUTLASS_TUNE_PRESET"
NAMES = ("ci", "quick", "default", "thorough")

_PACKAGE = Path(__file__).parent.parent
# A wheel has configs/ inside the package; a checkout has it alongside.
CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"

_FORMAT = 1
_SWITCHES = (ENABLED, ALWAYS, RECORD_FILE)  # they say whether to tune, and a preset says how
_KEYS = {s.name: s for s in (*SETTINGS.values(), BACKENDS) if s.name not in _SWITCHES}
_BACKENDS = {name: name for name in ("ATEN", "TRITON", "CUTLASS", "CUTEDSL")} | {"CUBLAS": "ATEN"}
"""The backend that is meant by each of these names, and by a near miss of one."""

Decorated = TypeVar("Decorated", bound=Callable[..., Any])


def load(name_or_path: str | os.PathLike[str]) -> dict[str, Any]:
    """The preset's values by setting, its base's included. ``ValueError`` says what is wrong."""
    path = _find(name_or_path)
    try:
        table = _read(path)
        _check_format(table.pop("format", _FORMAT))
        base = table.pop("base", "default")
        if base not in NAMES:
            raise ValueError(f"base must be one of {', '.join(NAMES)}; got {base!r}")
        values = {key: _value(key, written, path) for key, written in table.items()}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return values if name_or_path == "default" else load(base) | values


def beneath_variables(name_or_path: str | os.PathLike[str]) -> dict[str, Any]:
    """As ``load``, less the settings whose own environment variable is set."""
    values = load(name_or_path)
    return {name: value for name, value in values.items() if not _KEYS[name].text_in_environment}


def _find(name_or_path: object) -> Path:
    if name_or_path in NAMES:
        return CONFIGS / f"{name_or_path}.toml"
    choices = f"a preset is one of {', '.join(NAMES)}, or the path of a TOML file"
    if not isinstance(name_or_path, str | os.PathLike):
        raise ValueError(f"{choices}; got {name_or_path!r}")
    path = os.path.expanduser(name_or_path)
    if not os.path.exists(path):
        raise ValueError(f"{choices}; there is no {os.fspath(name_or_path)!r}")
    return Path(path)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(
            decode(path.read_bytes(), "it").replace("\r\n", "\n").replace("\r", "\n")
        )
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        spelling = 'Values are written as in 8, true, "always", [1, 2] and "none"'
        raise ValueError(f"it is not valid TOML: {error}. {spelling}") from None


def _check_format(number: object) -> None:
    if type(number) is not int or number < 1:
        raise ValueError(f"format must be {_FORMAT}; got {number!r}")
    if number > _FORMAT:
        raise ValueError(
            f"it has format {number}, and this version reads format {_FORMAT}: "
            "upgrade torch-cutlass-tune"
        )


def _value(key: str, written: Any, path: Path) -> Any:
    if key not in _KEYS:
        raise ValueError(_why_unknown(key, written))
    setting = _KEYS[key]
    if isinstance(written, str) and written.lower() == "none" and setting.is_valid(None):
        return None
    setting.check(written, key)
    if setting is BACKENDS:
        check_spelling(written)
    return (
        str(path.absolute().parent / os.path.expanduser(written)) if key == CACHE_DIR else written
    )


def check_spelling(backends: str) -> None:
    """Inductor ignores a name that it does not know. One unlike any may be a newer torch's."""
    for name in map(str.strip, backends.split(",")):
        close = difflib.get_close_matches(name.upper(), _BACKENDS, n=1, cutoff=0.75)
        if close and (meant := _BACKENDS[close[0]]) != name.upper():
            raise ValueError(f"{BACKENDS.name} names {name!r}; did you mean {meant}?")


def _why_unknown(key: str, written: object) -> str:
    if key in _SWITCHES:
        return f"{key} cannot be part of a preset, which says how to tune and not whether to"
    if isinstance(written, dict):
        return f"[{key}] is a table, and settings belong at the top level"
    keys = ["format", "base", *_KEYS]
    # Most keys share a prefix, which would make any of them look close.
    by_stem = {_stem(known): known for known in keys}
    if close := difflib.get_close_matches(_stem(key), by_stem, n=1):
        return f"there is no key {key!r}; did you mean {by_stem[close[0]]}?"
    return f"there is no key {key!r}; the keys are {', '.join(keys)}"


def _stem(key: str) -> str:
    return key.lower().removeprefix("cutlass_").removeprefix("tune_")


@dataclass(eq=False)
class _Visit:
    preset: Preset
    replaced: dict[str, Any]


# From torch 2.13, each thread and each asyncio task has assignments of its own.
_visits: ContextVar[tuple[_Visit, ...]] = ContextVar("preset_visits", default=())


class Preset(ContextDecorator):
    """Unlike Inductor's ``patch``, it can be entered again, and leaves nothing looking assigned."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._latest = _Visit(self, {})  # for one that is left in another context

    def __enter__(self) -> None:
        self._latest = visit = _Visit(self, {key: entries.assignment(key) for key in self._values})
        _visits.set((*_visits.get(), visit))
        for name, value in self._values.items():
            entries.assign(name, copy.copy(value))

    def __exit__(self, *error: object) -> None:
        visits = [visit for visit in _visits.get() if visit.replaced]
        own = next((visit for visit in reversed(visits) if visit.preset is self), self._latest)
        later = visits[visits.index(own) + 1 :] if own in visits else []
        _visits.set(tuple(visit for visit in visits if visit is not own))
        while own.replaced:
            name, value = own.replaced.popitem()
            # A later preset that outlasts this one, as a wide fixture's does, restores it instead.
            if heir := next((visit for visit in later if name in visit.replaced), None):
                heir.replaced[name] = value
            else:
                entries.assign(name, value)

    def __call__(self, decorated: Decorated) -> Decorated:
        if _runs_after_its_call(decorated):
            raise TypeError(
                f"a preset cannot decorate {decorated.__name__}, whose code runs after the call "
                "has returned: put a `with` block in that code"
            )
        return super().__call__(decorated)


def _runs_after_its_call(decorated: Callable[..., Any]) -> bool:
    if isinstance(decorated, type):
        return not issubclass(decorated, unittest.TestCase)  # torch's decorator knows these
    kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(is_kind(decorated) for is_kind in kinds)


def preset(name_or_path: str | os.PathLike[str]) -> Preset:
    """Apply a preset's settings in a ``with`` block, or in each call of a decorated function.

    It takes ``"ci"``, ``"quick"``, ``"default"``, ``"thorough"`` or the path of a TOML file, and
    raises ``ValueError`` at once for a bad one. It does not turn the backend on, and code that is
    already compiled needs ``torch.compiler.reset()``.
    """
    return Preset(load(name_or_path))


def check_environment() -> None:
    """Raises ``ValueError`` if the environment named a preset that could not be loaded."""
    if _environment_fault is not None:
        raise ValueError(f"{_environment_fault} (from {VARIABLE})")


def _take_defaults_from_environment() -> str | None:
    """Returns what went wrong, if anything: a bad variable must not break the import."""
    text = os.environ.get(VARIABLE, "").strip()
    try:
        values = beneath_variables(text) if text else {}
    except ValueError as error:
        return str(error)
    for name, value in values.items():
        entries.set_default(name, value)
    return None


_environment_fault = _take_defaults_from_environment()
