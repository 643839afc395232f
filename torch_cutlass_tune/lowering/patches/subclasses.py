"""Unwraps tensor subclasses, such as torchao's weights, with little work for the host.

At each call torch 2.11 asks every one for its parts, sizes and strides. At decode that takes longer
than our kernels do. Newer torches read the parts by the names that were traced, as this does.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from ...config.snapshot import is_enabled

IS_SLOW = importlib.util.find_spec("torch._functorch._aot_autograd.subclass_codegen") is None


def unwrap_as_traced(stock: Any, self: Any, compiled_fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Only for a graph whose results are plain tensors."""
    wrapper, metadata = stock(self, compiled_fn, *args, **kwargs), kwargs["runtime_metadata"]
    if any(isinstance(x, SubclassCreationMeta) for x in metadata.subclass_fw_graph_out_meta):
        return wrapper
    traced = metadata.subclass_inp_meta
    wrapped = {place: x for place, x in enumerate(traced) if isinstance(x, SubclassCreationMeta)}
    if not (wrapped and is_enabled() and all(map(_is_simple, wrapped.values()))):
        return wrapper
    parts = [(place, tuple(meta.attrs)) for place, meta in reversed(wrapped.items())]

    @functools.wraps(wrapper)
    def unwrapping(arguments: list[Any]) -> Any:
        if len(arguments) != len(traced):
            return wrapper(arguments)
        for place, names in parts:
            arguments[place : place + 1] = [getattr(arguments[place], name) for name in names]
        return tuple(compiled_fn(arguments))

    return unwrapping


def _is_simple(meta: Any) -> bool:
    """Whether its parts are plain tensors, and it passes no symbolic size or stride."""
    is_nested = any(isinstance(part, SubclassCreationMeta) for part in meta.attrs.values())
    return meta.arg_count == len(meta.attrs) and not is_nested
