"""A graph that could not be tuned is saved and loaded like any other, as servers do it."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import CompiledArtifact, standalone_compile
from torch._inductor.standalone_compile import AOTCompiledArtifact

import torch_cutlass_tune as tune
from tests.helpers import assert_matches

from .test_caches import compile_again


def layer(x, w):
    return F.linear(x, w).relu()


def standalone(inputs, aot, **settings):
    artifacts = []

    def backend(module, examples):
        options = {"config_patches": {"max_autotune_gemm": True, **settings}}
        artifacts.append(standalone_compile(module, examples, options=options, aot=aot))
        return module

    torch.compiler.reset()
    torch.compile(layer, backend=backend)(*inputs)
    return artifacts[0]


def saved_and_loaded(artifact, form, path):
    if form == "aot":
        return AOTCompiledArtifact.deserialize(artifact.serialize())
    artifact.save(path=str(path), format=form)
    return CompiledArtifact.load(path=str(path), format=form)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        *((form, {"cutlass_tune_total_time_limit_s": 0}) for form in ("aot", "binary", "unpacked")),
        ("binary", {"cutlass_tune_record_file": "record.json"}),
        ("aot", {"cutlass_tune_level": 0}),
    ],
    ids=str,
)
def test_a_fallback_is_saved_and_loaded_and_tuned_later(
    machine, tmp_path, monkeypatch, form, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "torch_cutlass_tune.runtime.artifacts._entries", {}
    )  # those of earlier tests
    inputs = machine.new(64, 64), machine.new(72, 64)
    expected = layer(*(x.double() for x in inputs))
    for attempt in "12":  # the second meets the first in Inductor's caches
        artifact = standalone(inputs, form == "aot", **cause)
        loaded = saved_and_loaded(artifact, form, tmp_path / attempt)
        assert_matches(loaded(*inputs)[0], expected)
    assert {decision.source for decision in tune.decisions()} == {"skipped"}

    loaded = saved_and_loaded(standalone(inputs, form == "aot"), form, tmp_path / "tuned")
    assert_matches(loaded(*inputs)[0], expected)
    assert machine.launched(loaded, *inputs) == {tune.decisions()[-1].candidate.kernel}
    assert list(tmp_path.glob("cache/decisions/*/*.json"))


@pytest.mark.parametrize("n", [72, 80, 88])  # the order of cached graphs is that of their hashes
def test_a_tuned_artifact_is_not_displaced_by_an_earlier_fallback(
    stand_in, tmp_path, monkeypatch, n
):
    inputs = torch.randn(64, 64).bfloat16(), torch.randn(n, 64).bfloat16()
    with monkeypatch.context() as patch:
        patch.setattr("torch_cutlass_tune.system.devices.is_capturing", lambda: True)
        standalone(inputs, aot=False).save(path=str(tmp_path / "fallback"))
    standalone(inputs, aot=False).save(path=str(tmp_path / "tuned"))
    CompiledArtifact.load(path=str(tmp_path / "fallback"))
    loaded = CompiledArtifact.load(path=str(tmp_path / "tuned"))
    assert stand_in.launches_of(lambda: loaded(*inputs)) == [tune.decisions()[-1].candidate]


@pytest.mark.parametrize("bundled", [False, True])
def test_fallbacks_do_not_pile_up_in_inductors_caches(stand_in, tmp_path, monkeypatch, bundled):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "graphs"))
    monkeypatch.setattr("torch_cutlass_tune.lowering.caches.fresh_cache_watch.usual_dir", None)
    with torch._functorch.config.patch(bundled_autograd_cache=bundled):
        for _ in range(3):
            assert compile_again(stand_in, cutlass_tune_on_miss="fallback") == (False, 0, False)
    assert len(list(tmp_path.glob("graphs/aotautograd/*/*"))) == 1
    assert len(list(tmp_path.glob("graphs/fxgraph/*/*/*"))) == (not bundled)
