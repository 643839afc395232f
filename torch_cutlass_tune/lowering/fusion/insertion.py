"""Adds nodes to the graph that is being lowered, each just before its user."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from .flow import is_fusible, is_tensor, may_be_mutated, size_node, value_of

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


def through_float32(node: Node) -> Node | None:
    """Casts it to float32 and back for Inductor's own work on it, and returns the first cast.

    Inductor makes nothing of those casts, but a kernel can then store the value between them.
    """
    users = sorted(x for x in node.users if is_tensor(x) and is_fusible(x))
    if not users or may_be_mutated(node):
        return None
    wide = cast(users[0], node, torch.float32)
    narrow = cast(users[0], wide, value_of(node).dtype)
    for user in users:
        user.replace_input_with(node, narrow)
    return wide


def like(node: Node, op: Any, *args: Any, **options: Any) -> Node:
    """A call before ``node`` with a copy of its metadata. Its value comes from tracing the op."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, args, options)
    with value_of(node).fake_mode:  # type: ignore[attr-defined]
        new.meta = {**node.meta, "val": op(*map_arg(args, lambda x: x.meta["val"]), **options)}
    return new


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
