"""A candidate's binary at run time: fetched or built when a graph is loaded, then launched."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from ..build.cache import built_elsewhere
from ..build.pool import build, wait_for
from ..build.source import Binary, BuildError, Source
from ..config.snapshot import current_settings
from ..core.decision import Candidate
from ..core.problem import Problem
from ..kernels import FAMILIES, source_of
from ..kernels.family import Launch, Launcher, LaunchError
from ..system import devices, journal
from . import artifacts

_MAX_LAUNCHERS = 256  # sizes per kernel


def binary_of(source: Source, built_by: str) -> Future[Binary]:
    """It is rebuilt if the cache has lost it, in parallel with the graph's other kernels."""
    settings = current_settings()
    if not (built_by and (imported := built_elsewhere(settings.cache_dir, source, built_by))):
        return build(source, settings)
    found: Future[Binary] = Future()
    found.set_result(imported[1])
    return found


class Binaries:
    def __init__(
        self, candidate: Candidate, problem: Problem, built_by: str = "", *, is_steady: bool = False
    ) -> None:
        self.candidate, self._is_steady = candidate, is_steady
        artifacts.note_kernel(source := source_of(candidate, problem), built_by)
        self._binary = binary_of(source, built_by)
        self._load = functools.lru_cache(_MAX_LAUNCHERS)(self._load_for)

    def launcher(self, problem: Problem, device: torch.device) -> Launcher | None:
        """For the SMs that GEMMs may use now. ``None``, with a warning, if it cannot be had."""
        gpu = devices.gpu_of(device)
        return None if isinstance(gpu, str) else self._load(problem, device.index, gpu.sms)

    def bind(
        self, problem: Problem, device: torch.device, addresses: Sequence[int]
    ) -> Launch | None:
        launcher = self.launcher(problem, device)
        try:
            return launcher.bind(*addresses) if launcher else None
        except LaunchError as error:
            self._give_up(error)
            return None

    def _load_for(self, problem: Problem, device: int, sms: int) -> Launcher | None:
        family = FAMILIES[self.candidate.family]
        try:
            binary = wait_for(self._binary)
            return family.load(self.candidate, problem, binary, device, sms, self._is_steady)
        except (BuildError, LaunchError) as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        journal.warn_once(f"a GEMM runs on ATen in place of {self.candidate}, because {error}")
