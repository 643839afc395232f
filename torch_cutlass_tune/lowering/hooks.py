"""Where we enter Inductor. While ``cutlass_tune_enabled`` is off, every hook passes straight on."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import utils
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import FxGraphCache, FxGraphHashDetails, GuardedCache
from torch._inductor.graph import GraphLowering

from .. import artifacts, devices, fingerprint, peers, store
from ..basis import bases_in
from ..config import entries
from ..config.snapshot import current_settings, is_enabled
from . import backends, caches, fusion, idle, ledger, seam, vectors


@functools.cache
def install() -> None:
    entries.set_default(entries.FINGERPRINT, fingerprint.sources())
    caches.watch_for_fresh_cache()
    artifacts.hook_saving()
    vectors.hook_decomposition()
    _hook_choices()
    _hook_lowering()
    _hook_backend_list()
    _hook_cache_key()
    _hook_graph_cache()
    _hook_autograd_cache()
    _hook_lookup()


def _hook_choices() -> None:
    # On the base class, not as `inductor_choices_class`: that slot is the user's, may be set after
    # enable() or per compile, and is cached per thread.
    stock = InductorChoices.get_template_configs

    @functools.wraps(stock)
    def get_template_configs(
        self: Any, kernel_inputs: Any, templates: Any, op_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        overrides = args[0] if args else kwargs.get("kwarg_overrides")
        ours = seam.enter(kernel_inputs, op_name, overrides) if is_enabled() else []
        return [*stock(self, kernel_inputs, templates, op_name, *args, **kwargs), *ours]

    InductorChoices.get_template_configs = get_template_configs


def _hook_lowering() -> None:
    # Not as `post_grad_custom_post_pass`, which is the user's slot too.
    stock = GraphLowering.run

    @functools.wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_enabled():
            idle.note_graph()
            fusion.fuse_epilogues(self)
        return stock(self, *args, **kwargs)

    GraphLowering.run = run


def _hook_backend_list() -> None:
    stock = utils._use_autotune_backend

    @functools.wraps(stock)
    def use_autotune_backend(backend: str) -> bool:
        if is_enabled() and backends.is_listed("CUTLASS"):
            if backend.upper() == "CUTLASS":
                return False  # the word means us, so the in-tree backend stays asleep
            if backend.upper() == "ATEN":
                return True  # in reserve, for what we decline; see backends.listed
        return stock(backend)

    utils._use_autotune_backend = use_autotune_backend


def _hook_cache_key() -> None:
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
            settings = current_settings()
            toolchains = {f"{gpu.sms} SMs, {fingerprint.toolchain(gpu, settings)}" for gpu in gpus}
            self.cutlass_tune_toolchains = "\n".join(sorted(toolchains))
            if settings.search.level == 0:  # any new entry may be the most thorough
                self.cutlass_tune_store = store.contents(settings.cache_dir)

    FxGraphHashDetails.__init__ = init


def _hook_graph_cache() -> None:
    stock = FxGraphCache._save_graph

    @functools.wraps(stock)
    def save_graph(key: str, compiled_graph: Any, *args: Any, **kwargs: Any) -> None:
        if ledger.PROVISIONAL not in _code_of(compiled_graph):
            stock(key, compiled_graph, *args, **kwargs)

    FxGraphCache._save_graph = staticmethod(save_graph)


def _hook_autograd_cache() -> None:
    cache: Any = AOTAutogradCache
    stock = cache.save

    @functools.wraps(stock)
    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if ledger.PROVISIONAL not in _code_of(entry):
            stock(key, entry, *args, **kwargs)

    cache.save = staticmethod(save)


def _hook_lookup() -> None:
    cache: Any = GuardedCache  # the base of both graph caches
    stock = cache.iterate_over_candidates.__func__

    @functools.wraps(stock)
    def iterate_over_candidates(cls: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for candidate in stock(cls, *args, **kwargs):
            if not is_enabled() or _may_be_served(_code_of(candidate[0])):
                yield candidate

    cache.iterate_over_candidates = classmethod(iterate_over_candidates)


def _may_be_served(code: str) -> bool:
    if ledger.NOT_FOR_RANKS in code and peers.is_in_job():
        return False
    settings = caches.compile_settings()
    return all(basis.holds(settings) for basis in bases_in(code))


def _code_of(cached: Any) -> str:
    """With `bundled_autograd_cache`, an autograd entry holds its graphs, and not their keys."""
    halves = (getattr(cached, name, None) for name in ("compiled_fw", "compiled_bw"))
    graphs = (cached, *(getattr(half, "result", None) for half in halves))
    return "\n".join(getattr(graph, "source_code", None) or "" for graph in graphs)
