"""Joins Inductor. With ``config``, this is the only code that knows its private API."""

import functools

import torch

from ..system.journal import warn_once
from .patches.patch import PatchError


@functools.cache
def install() -> str | None:
    """Patches torch, once. If this torch does not fit, it stays as it is, and this says why."""
    try:
        from .patches import table  # takes seconds, so only when first needed

        table.install()
    except (ImportError, AttributeError, PatchError) as error:
        fault = f"torch {torch.__version__} is not supported ({error}): upgrade torch-cutlass-tune"
        warn_once(f"the backend stays off, because {fault}")
        return fault
    return None
