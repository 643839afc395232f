"""``cutlass-tune run`` puts this directory on ``PYTHONPATH``, for the script and its children.

The backend is imported only when it is first needed. Any earlier, and torch would read the
environment before the script has set it.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))

_NEEDED_BY = {
    "torch": ("compile", "compiler.load_cache_artifacts"),
    "torch._inductor.utils": ("clear_caches",),  # the first step of fresh_cache(), which we watch
}


def _import_backend() -> None:
    if importlib.util.find_spec("torch_cutlass_tune") is None:  # run from a checkout
        sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
    importlib.import_module("torch_cutlass_tune")  # the environment turns it on


def _import_backend_before(module: ModuleType, path: str) -> None:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, module)
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch_cutlass_tune" not in sys.modules:
            _import_backend()
        return stock(*args, **kwargs)

    setattr(owner, name, call)


class _AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in _NEEDED_BY:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterTorch))
        spec: Any = next(filter(None, (f.find_spec(name, *args, **kwargs) for f in others)), None)
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                paths = _NEEDED_BY[name]
                if module.__name__ == name and hasattr(module, paths[0]):
                    for path in paths:
                        _import_backend_before(module, path)

            spec.loader.exec_module = exec_module
        return spec


def _run_the_one_that_this_hides() -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
