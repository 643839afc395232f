"""What Inductor's graph cache and our store may serve, with the CPU stand-in."""

import json
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor
from torch._inductor.utils import fresh_cache

import torch_cutlass_tune as tune
from tests.helpers import run_python
from torch_cutlass_tune.config import entries

from .stand_in import Timer
from .test_compile import new, run, run_mm


def compile_again(stand_in, **changes):
    """Whether the graph came from the cache, how many candidates were timed, and who won."""
    torch.compiler.reset()
    counters.clear()
    tune.stats(reset=True)
    with inductor.patch(changes):
        launched = run_mm(stand_in)
    return bool(counters["inductor"]["fxgraph_cache_hit"]), tune.stats().timings, bool(launched)


def test_a_graph_is_served_only_under_the_settings_that_made_it(stand_in, tmp_path):
    assert compile_again(stand_in) == (False, 3, True)
    assert compile_again(stand_in) == (True, 0, True)
    assert compile_again(stand_in, cutlass_tune_cache_dir=tmp_path / "other") == (True, 0, True)
    assert compile_again(stand_in, cutlass_max_profiling_configs=2) == (False, 2, True)
    assert compile_again(stand_in, cutlass_swizzle_values=[4]) == (False, 3, True)
    assert compile_again(stand_in, cutlass_tune_enabled=False) == (False, 0, False)
    assert compile_again(stand_in, **{entries.FINGERPRINT: "an upgrade"}) == (False, 0, True)
    tune.disable()
    assert compile_again(stand_in)[1:] == (0, False)


def test_a_list_edited_in_place_is_another_setting(stand_in):
    with inductor.patch(cutlass_swizzle_values=[2]):
        compile_again(stand_in)
        tune.config.cutlass_swizzle_values.append(4)
        assert compile_again(stand_in) == (False, 3, True)


def test_the_store_serves_a_graph_that_is_lowered_again(stand_in):
    compile_again(stand_in)
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 0, True)
    assert [d.source for d in tune.decisions()] == ["tuned", "stored"]
    assert tune.stats().store_hits == 1


def test_other_rivals_are_another_contest(stand_in):
    stand_in.ours_us = 100.0
    assert compile_again(stand_in, max_autotune_gemm_backends="CUTLASS") == (False, 3, True)
    assert compile_again(stand_in) == (False, 3, False)


@pytest.mark.parametrize(
    "changes", [{"autotune_local_cache": False}, {"force_disable_caches": True}]
)
def test_inductors_switches_bypass_the_store(stand_in, changes):
    compile_again(stand_in)
    assert compile_again(stand_in, fx_graph_cache=False, **changes) == (False, 3, True)


def test_fresh_cache_bypasses_the_store_while_it_lasts(stand_in):
    compile_again(stand_in)
    with fresh_cache():
        assert compile_again(stand_in) == (False, 3, True)
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 0, True)


def test_a_stored_kernel_name_that_we_would_not_have_tried_is_a_miss(stand_in, cache_dir):
    compile_again(stand_in)
    (path,) = cache_dir.glob("decisions/*/*.json")
    path.write_text(path.read_text().replace("cutlass_tune_cute", "'); print('"))
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 3, True)


@pytest.mark.parametrize(
    ("error", "bundled"),
    [
        (torch.OutOfMemoryError(), False),
        (torch.OutOfMemoryError(), True),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), False),
    ],
    ids=["allocator", "bundled-cache", "driver", "cublas"],
)
def test_a_graph_that_fell_back_for_lack_of_memory_is_tuned_next_time(
    stand_in, monkeypatch, error, bundled
):
    with torch._functorch.config.patch(bundled_autograd_cache=bundled):
        with monkeypatch.context() as patch:
            patch.setattr(Timer, "prepare", Mock(side_effect=error))
            assert compile_again(stand_in) == (False, 0, False)
        assert "not enough free GPU memory" in tune.decisions()[-1].reason
        assert compile_again(stand_in) == (False, 3, True)
        assert compile_again(stand_in)[1:] == (0, True)


def test_a_cache_that_cannot_be_written_is_one_warning_for_all_gemms(stand_in, tmp_path, caplog):
    (tmp_path / "file").touch()
    with inductor.patch(cutlass_tune_cache_dir=tmp_path / "file" / "cache"):
        assert compile_again(stand_in) == (False, 3, True)
        assert len(run(stand_in, torch.mm, new(8, 16), new(16, 24))) == 1
    assert caplog.text.count("cannot write") == 1


def test_a_cached_graph_runs_and_explains_itself_in_a_new_process(tmp_path):
    script = """
        import json, pytest, torch, torch_cutlass_tune as tune
        from tests.lowering.stand_in import StandIn
        stand_in = StandIn(pytest.MonkeyPatch())
        tune.enable()
        a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16)
        c = torch.randn(64, 64)
        compiled = torch.compile(lambda: (a @ b, c @ c), mode="max-autotune-no-cudagraphs")
        torch.testing.assert_close(compiled(), (a @ b, c @ c))
        print(json.dumps({
            "graph_hits": torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"],
            "timings": tune.stats().timings,
            "launches": len(stand_in.launches_of(compiled)),
            "decisions": [[d.winner, d.source] for d in tune.decisions()],
        }))
    """
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs"),
        "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "CUTLASS",
        "TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS": "2",
    }
    first, second = (json.loads(run_python(script, **environment)) for _ in range(2))
    assert first == {
        "graph_hits": 0,
        "timings": 2,
        "launches": 1,
        "decisions": [["cutlass", "tuned"], [None, "skipped"]],
    }
    assert second == {
        "graph_hits": 1,
        "timings": 0,
        "launches": 1,
        "decisions": [["cutlass", "stored"], [None, "skipped"]],
    }
