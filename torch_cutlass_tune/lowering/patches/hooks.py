"""Where we enter Inductor. While ``cutlass_tune_enabled`` is off, every hook passes straight on."""

from __future__ import annotations

import functools
from typing import Any

from torch._inductor import utils
from torch._inductor.choices import InductorChoices
from torch._inductor.graph import GraphLowering

from ...config import entries
from ...config.snapshot import is_enabled
from ...runtime import artifacts
from ...store import fingerprint
from .. import backends, caches, fusion, idle, ownership
from ..gemm import seam
from . import graph_cache, vectors


@functools.cache
def install() -> None:
    entries.set_default(entries.FINGERPRINT, fingerprint.sources())
    caches.watch_for_fresh_cache()
    artifacts.hook_saving()
    vectors.hook_decomposition()
    _hook_choices()
    _hook_lowering()
    _hook_backend_list()
    graph_cache.hook_caches()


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
            ownership.disown_inputs(self)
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
