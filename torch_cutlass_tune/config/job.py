"""The environment of a process: what torchrun says in it, and what ``run`` passes on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Rank:
    number: int = 0
    of: int = 1
    on_host: int = 0


@dataclass(frozen=True)
class Member:
    """A process's place in its job."""

    rank: int
    ranks: int
    host: str | None
    """The number of its host, if torchrun started it."""
    restarts: str
    """How many failures torchrun has answered with a restart on that host. Others may differ."""


def rank() -> Rank:
    """The only one, unless the launcher keeps a store.

    One that rank 0 kept would have to wait for all to join, and would end before they had.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return Rank(on_host=_number("LOCAL_RANK"))
    return Rank(*map(_number, ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def member(rank: int, ranks: int) -> Member:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") or "0"
    return Member(rank, ranks, os.environ.get("GROUP_RANK"), restarts)


def shares_host() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a number; got {text!r}")
    return int(text)


def environment_with(settings: Mapping[str, str], first_on_path: Path) -> dict[str, str]:
    """For a new interpreter. ``settings`` are the variables to add."""
    path = os.pathsep.join(filter(None, [str(first_on_path), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **settings, "PYTHONPATH": path}
