"""Checks torchao's weights at each call with little work for the host.

Dynamo flattens every tensor subclass twice, to see that its attributes and the names of its parts
are as they were traced. At decode that takes longer than our kernels do. torchao's flattening only
collects the attributes that its class names, so one read of those shows the same.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from dataclasses import replace
from typing import Any

from torch._dynamo.guards import GuardBuilder, get_verbose_code_parts
from torch._dynamo.source import SubclassAttrListSource
from torch._guards import CompileContext, Guard

# Dynamo builds its guards outside the `options` of a compile, which may be what enables us.
_ours: weakref.WeakSet[CompileContext] = weakref.WeakSet()


def note_compile() -> None:
    if context := CompileContext.try_get():
        _ours.add(context)


def check_by_name(stock: Any, self: Any, sorted_guards: Any, *args: Any, **kwargs: Any) -> Any:
    if CompileContext.try_get() in _ours:
        sorted_guards = list(map(_lightened, sorted_guards))
    return stock(self, sorted_guards, *args, **kwargs)


def _lightened(guard: Guard) -> Guard:
    if isinstance(guard.originating_source, SubclassAttrListSource):
        return replace(guard, create_fn=functools.partial(_guard_parts, guard))
    if guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH:
        return replace(guard, create_fn=functools.partial(_guard_attributes, guard))
    return guard


def _guard_parts(original: Any, builder: Any, _: Guard) -> None:
    """For torchao, ``_guard_attributes`` sees which parts are there."""
    if not _is_of_torchao(builder.get(original.originating_source.base)):
        original.create_fn(builder, original)


def _guard_attributes(original: Any, builder: Any, __: Guard) -> None:
    if not _is_of_torchao(weight := builder.get(original)):
        original.create_fn(builder, original)
        return
    _, attributes = weight.__tensor_flatten__()
    optional = (f"{x}.__class__" for x in getattr(weight, "optional_tensor_data_names", ()))
    read = operator.attrgetter("__class__", *attributes, *optional)
    traced = copy.deepcopy(read(weight))
    code = get_verbose_code_parts(f"{original.name} has the attributes {traced}", original)
    manager = builder.get_guard_manager(original)
    manager.add_lambda_guard(lambda x: read(x) == traced, code, original.user_stack)


def _is_of_torchao(tensor: Any) -> bool:
    """Whether it is flattened, and compared, in torchao's usual way."""
    flatten = type(tensor).__tensor_flatten__
    is_usual = f"{flatten.__module__}.{flatten.__qualname__}".startswith(
        "torchao.utils.TorchAOBase"
    )
    return is_usual and not hasattr(tensor, "__metadata_guard__")
