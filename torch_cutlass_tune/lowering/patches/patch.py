"""One wrapped function of torch, and the check that this torch still has it as we expect."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class PatchError(RuntimeError):
    """A function to be wrapped is missing, or has other parameters."""


@dataclass(frozen=True)
class Patch:
    owner: str
    """The module, class or dict that holds the function, as ``pkgutil.resolve_name`` reads it."""
    name: Any
    """Its attribute, or its key in the dict."""
    wrapper: Callable[..., Any]
    """Takes the stock function, and then that function's arguments under the same names."""

    def prepared(self) -> Callable[[], None]:
        """Checks the target, and returns the function that installs the wrapper."""
        try:
            owner = pkgutil.resolve_name(self.owner)
            is_dict = isinstance(owner, dict)
            found = owner[self.name] if is_dict else inspect.getattr_static(owner, self.name)
        except (ImportError, AttributeError, KeyError):
            raise PatchError(f"{self} is missing") from None
        stock = getattr(found, "__func__", found)
        if not callable(stock) or not self._fits(stock):
            raise PatchError(f"{self} has another signature")

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(stock, *args, **kwargs)

        new = type(found)(wrapped) if isinstance(found, classmethod | staticmethod) else wrapped
        put = dict.__setitem__ if is_dict else setattr
        return functools.partial(put, owner, self.name, new)

    def _fits(self, stock: Callable[..., Any]) -> bool:
        """A wrapper that ends in ``*args`` allows further parameters."""
        _, *ours = inspect.signature(self.wrapper).parameters.values()
        named = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD]
        theirs = list(inspect.signature(stock).parameters)
        return named == (theirs if len(named) == len(ours) else theirs[: len(named)])

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"


def apply(patches: Sequence[Patch]) -> None:
    """Installs all of them, or raises ``PatchError`` and installs none."""
    for install in [patch.prepared() for patch in patches]:
        install()
