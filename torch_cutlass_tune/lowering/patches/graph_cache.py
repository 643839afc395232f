"""What Inductor's graph caches must know of us: our part of their keys, and what not to serve.

Every graph is saved as usual, so that it can be serialised and loaded. Only a compile, which could
do better than a cached graph, passes one over.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import compile_fx
from torch._inductor.codecache import FxGraphCache, FxGraphHashDetails, GuardedCache, sha256_hash

from ... import store
from ...config.snapshot import is_enabled
from ...store import fingerprint
from ...system import devices, switches
from ...tuning import ranks
from ...tuning.dependency import dependencies_in
from .. import graph_state, idle
from ..caches import compile_settings

_is_compiling = ContextVar("is_compiling", default=False)


def hook_caches() -> None:
    _hook_key()
    _hook_lookup()
    autograd: Any = AOTAutogradCache
    autograd.try_load = staticmethod(_as_compile(autograd.try_load))
    compile_fx._compile_fx_inner = _as_compile(compile_fx._compile_fx_inner)


def _hook_key() -> None:
    # The usable SMs, and which compilers matter, depend on the GPU, so no entry of the
    # config can hold them. Both of Inductor's graph caches hash every attribute of this object.
    stock = FxGraphHashDetails.__init__

    @functools.wraps(stock)
    def init(self: Any, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, gm, example_inputs, *args, **kwargs)
        if is_enabled():
            idle.note_graph()
            used = {x.device for x in example_inputs if isinstance(x, torch.Tensor)}
            gpus = [gpu for gpu in map(devices.gpu_of, used) if not isinstance(gpu, str)]
            settings = compile_settings()
            toolchains = {f"{gpu.sms} SMs, {fingerprint.toolchain(gpu, settings)}" for gpu in gpus}
            self.cutlass_tune_toolchains = "\n".join(sorted(toolchains))
            self.cutlass_tune_math = f"{switches.allows_tf32()} {settings.search.unsplit_dtypes}"
            if settings.search.level == 0:  # any new entry may be the most thorough
                self.cutlass_tune_store = store.contents(settings.cache_dir)

    FxGraphHashDetails.__init__ = init


def _as_compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that compiles on a miss. A load of a saved artifact cannot do that."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _is_compiling.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _is_compiling.reset(token)

    return call


def _hook_lookup() -> None:
    cache: Any = GuardedCache  # the base of both graph caches
    stock = cache.iterate_over_candidates.__func__

    def versions_of(half: Any) -> list[Any]:
        """The forward or backward graph of an autograd entry, which holds it or only its key."""
        if not hasattr(half, "fx_graph_cache_info"):
            return [half.result]
        found = stock(FxGraphCache, True, None, half.fx_graph_cache_info[0])
        return [graph for graph, *_ in found if graph.guards_expr == half.fx_graph_guard_expr]

    def faults_of(cached: Any) -> set[str]:
        # An autograd entry is judged here already: were it served and its graph then passed over,
        # `standalone_compile` would be left with two entries, and could save neither.
        halves = filter(None, (getattr(cached, f"compiled_{x}", None) for x in ("fw", "bw")))
        faults: set[str] = set()
        for versions in [*map(versions_of, halves), [cached]]:
            found = list(map(_fault, versions))
            if all(found):
                faults.update(found)
        return faults

    @functools.wraps(stock)
    def iterate_over_candidates(
        cls: Any, local: bool, remote_cache: Any, key: str
    ) -> Iterator[Any]:
        last_resorts = []
        for candidate in stock(cls, local, remote_cache, key):
            cached, content, *_ = candidate
            faults = faults_of(cached) if is_enabled() else set()
            if not faults:
                yield candidate
            elif not _is_compiling.get():
                last_resorts.append(candidate)
            elif graph_state.PROVISIONAL in faults:  # replaced, or each run would add one more
                with contextlib.suppress(OSError):
                    Path(cls._get_tmp_dir_for_key(key), sha256_hash(content)).unlink()
        yield from last_resorts

    cache.iterate_over_candidates = classmethod(iterate_over_candidates)


def _fault(graph: Any) -> str:
    """The line of its code for which a cached graph must be compiled again, or else ""."""
    code = getattr(graph, "source_code", None) or ""
    if graph_state.PROVISIONAL in code:
        return graph_state.PROVISIONAL
    if graph_state.NOT_FOR_RANKS in code and ranks.is_in_job():
        return graph_state.NOT_FOR_RANKS
    settings = compile_settings()
    return next(
        (
            dependency.comment
            for dependency in dependencies_in(code)
            if not dependency.holds(settings)
        ),
        "",
    )
