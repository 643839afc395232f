"""Unwraps tensor subclasses, such as torchao's weights, with little work for the host.

At each call torch 2.11 asks every one for its parts, sizes and strides. At decode that takes longer
than our kernels do. Newer torches read the parts by the names that were traced, as this does.
"""

from __future__ import annotations

import importlib.util
from typing import Any

from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from ...config.snapshot import is_enabled

IS_SLOW = importlib.util.find_spec("torch._functorch._aot_autograd.subclass_codegen") is None


def unwrap_as_traced(stock: Any, wrapped_args: list[Any], **options: Any) -> list[Any]:
    traced = options.get("subclass_metas")
    if not (traced and is_enabled()) or len(traced) != len(wrapped_args):
        return stock(wrapped_args, **options)
    plain = []
    for argument, meta in zip(wrapped_args, traced, strict=True):
        if type(meta) is not SubclassCreationMeta:
            plain.append(argument)
        elif _is_simple(meta) and type(argument) is meta.original_subclass_type:
            plain += [getattr(argument, name) for name in meta.attrs]
        else:
            plain += stock([argument], **options | {"subclass_metas": [meta]})
    return plain


def _is_simple(meta: Any) -> bool:
    """Whether its parts are plain tensors, and it passes no symbolic size or stride."""
    return meta.arg_count == len(meta.attrs) and SubclassCreationMeta not in map(
        type, meta.attrs.values()
    )
