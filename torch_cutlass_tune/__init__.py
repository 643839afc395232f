"""CUTLASS GEMM autotuning for ``torch.compile(mode="max-autotune")``."""

from . import config
from .config.presets import preset
from .lowering import install as _install
from .report.coverage import summary
from .runtime import artifacts as _artifacts  # noqa: F401 (torch must know their type to load them)
from .system.journal import decisions, stats

__version__ = "0.1.0"
__all__ = ["config", "decisions", "disable", "enable", "preset", "stats", "summary"]


def enable(*, always: bool | None = None) -> None:
    """Let tuned CUTLASS kernels compete in every later max-autotune compile. Idempotent.

    This turns ``cutlass_tune_enabled`` on by default; a value that you set yourself stays.
    With ``always=True`` they also compete with ATen in every other mode, until ``disable()``.
    """
    config._enable(always)


def disable() -> None:
    """Make every later compile stock Inductor's. Code that is already compiled keeps working."""
    config._disable()


config._call_when_enabled(_install)
