"""Turns what a contestant raised into a record."""

from __future__ import annotations

from ..build.source import BuildError, RejectedError
from ..core.decision import Failure, FailureKind
from ..kernels.family import LaunchError
from ..system import devices

_KINDS: dict[type, FailureKind] = {
    BuildError: "build",
    RejectedError: "rejected",
    LaunchError: "launch",
}


def failure_of(contestant: object, error: BaseException, otherwise: FailureKind) -> Failure:
    kind = _KINDS.get(type(error), otherwise)
    detail = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    is_short = kind not in ("build", "rejected") and devices.is_out_of_memory(error)
    return Failure(str(contestant), "out_of_memory" if is_short else kind, detail)
