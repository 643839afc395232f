"""Compiles the Triton templates that are rivals in one graph, before any of them is timed.

They are compiled on threads here, and not in Inductor's worker processes. Under torch 2.11 for
CUDA 13 those use another ptxas than this process, which then misses Triton's cache and compiles
each template again, one after the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

from torch._inductor.select_algorithm import TritonTemplateCaller
from torch._inductor.utils import restore_stdout_stderr

from ...build import pool
from ...core.settings import Settings


class TemplateQueue:
    def __init__(self) -> None:
        self._waiting: dict[str, Any] = {}

    def add(self, choices: Sequence[Any]) -> None:
        for choice in choices:
            if isinstance(choice, TritonTemplateCaller):
                self._waiting.setdefault(choice.kernel_hash_key(), choice)

    def compile(self, settings: Settings) -> None:
        """Returns when all are done: a thread that held the GIL later would stall the timer.

        Failures are left to the contest, which meets and records them when it runs the template.
        """
        templates, self._waiting = self._waiting.values(), {}
        with restore_stdout_stderr():
            wait([pool.run_beside(template.precompile, settings) for template in templates])
