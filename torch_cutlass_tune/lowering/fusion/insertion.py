"""Adds nodes to the graph that is being lowered, each just before its user."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from .flow import is_tensor, size_node, value_of

CAST, IOTA = torch.ops.prims.convert_element_type.default, torch.ops.prims.iota.default


def call(user: Node, shape: Any, dtype: torch.dtype, op: Any, /, *args: Any, **kwargs: Any) -> Node:
    """Its value is contiguous: tracing the op could add guards."""
    V.graph.garbage_collect_values = False  # its list of last uses is out of date
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, args, kwargs)
    like = value_of(next(filter(is_tensor, (user, *node.all_input_nodes))))
    with like.fake_mode:  # type: ignore[attr-defined]
        node.meta = {"val": like.new_empty(shape, dtype=dtype)}
    node.meta |= {"custom": user.meta["custom"]} if "custom" in user.meta else {}
    return node


def cast(user: Node, source: Node, dtype: torch.dtype) -> Node:
    return call(user, value_of(source).shape, dtype, CAST, source, dtype)


def view(user: Node, op: Any, source: Node, *arguments: Any) -> Node:
    node = call(user, (), value_of(source).dtype, op, source, *arguments)
    with value_of(source).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = op(*map_arg(node.args, lambda x: x.meta["val"]))
    return node


def sizes(user: Node, shape: Iterable[Any]) -> list[Any]:
    """As the argument of an op."""
    return [size if type(size) is int else size_node(user, size) for size in shape]


def arange(user: Node, tensor: Node, dtype: torch.dtype) -> Node:
    """As long as the tensor."""
    size: Any = value_of(tensor).shape[0]
    (length,) = sizes(user, [size])
    options = {"dtype": dtype, "device": value_of(user).device, "requires_grad": False}
    return call(user, (size,), dtype, IOTA, length, start=0, step=1, **options)
