"""Every function of torch that we wrap. Each passes straight on while the backend is off.

``config/entries.py`` also adds our settings to Inductor's config, when the package is imported.
"""

from __future__ import annotations

import functools

import torch
from torch._inductor import decomposition
from torch._inductor.utils import clear_on_fresh_cache

from ...config import entries
from ...runtime import artifacts
from ...store import fingerprint
from .. import caches
from . import choices, graph_cache, guards, launches, padding, subclasses, vectors
from .patch import Patch, apply

_CODECACHE = "torch._inductor.codecache"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache"
_SUBCLASSES = "torch._functorch._aot_autograd.runtime_wrappers:AOTDispatchSubclassWrapper"
_DECOMPOSITIONS = "torch._inductor.decomposition:decompositions"

PATCHES = (
    # Inductor's own slots for these two, `inductor_choices_class` and `post_grad_custom_post_pass`,
    # are the user's, who may set them after enable() or for one compile.
    Patch("torch._inductor.choices:InductorChoices", "get_template_configs", choices.add_ours),
    Patch("torch._inductor.graph:GraphLowering", "run", choices.tune_before_lowering),
    Patch("torch._functorch.aot_autograd", "create_aot_state", choices.warm_up_while_tracing),
    Patch("torch._inductor.utils", "_use_autotune_backend", choices.read_backend_list),
    Patch(_DECOMPOSITIONS, torch.ops.aten.mm.default, vectors.decompose_unless_ours),
    Patch(_DECOMPOSITIONS, torch.ops.aten.mm.dtype, vectors.decompose_unless_ours),
    Patch("torch._inductor.fx_passes.pad_mm", "should_pad", padding.pad_if_it_pays),
    Patch(f"{_CODECACHE}:FxGraphHashDetails", "__init__", graph_cache.extend_key),
    Patch(f"{_CODECACHE}:GuardedCache", "iterate_over_candidates", graph_cache.pass_over_stale),
    Patch("torch._inductor.output_code:CompiledFxGraph", "post_compile", graph_cache.note_products),
    Patch(_AUTOGRAD_CACHE, "try_load", graph_cache.as_compile),
    Patch("torch._inductor.compile_fx", "_compile_fx_inner", graph_cache.as_compile),
    Patch("torch.compiler._cache:CacheArtifactManager", "serialize", artifacts.add_ours),
    Patch("torch._dynamo.guards:CheckFunctionManager", "build_guards", guards.check_by_name),
    *[Patch(_SUBCLASSES, "post_compile", subclasses.unwrap_as_traced)] * subclasses.IS_SLOW,
)

FOR_PYTEST = (
    Patch("torch.cuda:CUDAGraph", "capture_end", launches.note_capture),
    Patch("torch.cuda:CUDAGraph", "replay", launches.note_replay),
    Patch("torch_cutlass_tune.runtime.binaries:Binaries", "bind", launches.note_launches),
)


def install() -> None:
    apply(PATCHES)
    decomposition.fast_random_decomps.cache_clear()
    clear_on_fresh_cache(caches.fresh_cache_watch)
    entries.set_default(entries.FINGERPRINT, fingerprint.graphs())


@functools.cache
def watch_launches() -> None:
    """For ``launches.recording``. What was first launched or captured before this stays unseen."""
    apply(FOR_PYTEST)
