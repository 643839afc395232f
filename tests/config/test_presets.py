import asyncio
import contextvars
import itertools
import json
import math
import shutil
import threading
import types
import unittest

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_in, run_python
from tests.lowering.stand_in import StandIn
from torch_cutlass_tune import config
from torch_cutlass_tune.config import entries, presets
from torch_cutlass_tune.config.schema import ALWAYS, CACHE_DIR, ENABLED, RECORD_FILE, SETTINGS
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.system import deadline

CAP, LEVEL = "cutlass_max_profiling_configs", "cutlass_tune_level"
SWIZZLES, BACKENDS = "cutlass_swizzle_values", "max_autotune_gemm_backends"


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def assignments():
    return {name: entries.assignment(name) for name in (*SETTINGS, BACKENDS)}


def test_the_names_are_the_files():
    assert sorted(presets.NAMES) == sorted(path.stem for path in presets.CONFIGS.glob("*.toml"))


def test_the_default_preset_is_the_schemas_defaults():
    outside = (ENABLED, ALWAYS, RECORD_FILE, CACHE_DIR, "cutlass_tune_build_jobs")
    defaults = {name: s.default for name, s in SETTINGS.items() if name not in outside}
    assert presets.load("default") == defaults


def test_ci_leaves_nothing_to_search_and_has_no_time_limit():
    with config.patch(cutlass_tune_total_time_limit_s=1, cutlass_tune_level=0), tune.preset("ci"):
        settings = current_settings()
    search = settings.search
    assert (search.cap, len(search.swizzles), search.level) == (1, 1, 1)
    assert (search.basin_probes, search.max_refine_iters, search.runoff) == (False, 0, False)
    assert (search.time_limit_s, settings.total_time_limit_s) == (math.inf, None)
    assert (settings.stock_fallback, settings.fuse_epilogues) == (False, "always")
    assert not config.cutlass_tune_enabled


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(presets.NAMES, 2)))
def test_a_preset_is_the_same_inside_another(outer, inner):
    with tune.preset(inner):
        alone = current_settings()
    with tune.preset(outer):
        around = current_settings()
        with tune.preset(inner):
            assert current_settings() == alone != around
        assert current_settings() == around


def test_leaving_restores_what_was_assigned_and_what_was_not(written):
    mine = tune.preset(written(f'base = "ci"\n{BACKENDS} = "ATEN"'))

    def meddle():
        with mine, mine:
            assert inductor.max_autotune_gemm_backends == "ATEN"
            config.cutlass_tune_level = 4
            config.cutlass_swizzle_values.append(8)
            raise KeyError

    with config.patch(CAP, 7):
        entries.unassign(LEVEL)
        before = assignments()
        with pytest.raises(KeyError):
            meddle()
        assert assignments() == before
    with mine:
        assert config.cutlass_swizzle_values == [2]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_presets_may_be_left_in_any_order(order, written):
    names = ["ci", written(f'{LEVEL} = 4\n{BACKENDS} = "ATEN"'), "thorough"]
    entered, before = [tune.preset(name) for name in names], assignments()
    for preset in entered:
        preset.__enter__()
    for count, leaving in enumerate(order, 1):
        entered[leaving].__exit__(None, None, None)
        expected = dict(before)
        for staying in sorted(order[count:]):
            expected |= presets.load(names[staying])
        assert assignments() == expected


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an earlier torch's settings are global")
@pytest.mark.parametrize("second", ["ci", "thorough"])
def test_each_task_leaves_its_own_preset(second):
    shared, before = {name: tune.preset(name) for name in presets.NAMES}, assignments()

    async def task(name, turns):
        with shared[name]:
            for _ in range(turns):
                await asyncio.sleep(0)
        return assignments()

    async def both():
        return await asyncio.gather(task("ci", 1), task(second, 2))

    assert asyncio.run(both()) == [before, before]


def test_a_preset_may_be_left_in_another_context_as_by_an_async_fixture():
    inner, before = tune.preset("ci"), assignments()
    with tune.preset("thorough"):
        inner.__enter__()
        contextvars.copy_context().run(inner.__exit__)
    assert assignments() == before
    contextvars.copy_context().run(inner.__enter__)
    inner.__exit__()
    assert assignments() == before


def test_a_decorated_function_may_call_itself_and_run_in_any_thread():
    @tune.preset("thorough")
    def levels(depth):
        return [*(levels(depth - 1) if depth else []), config.cutlass_tune_level]

    seen = [config.cutlass_tune_level]
    thread = threading.Thread(target=lambda: seen.extend(levels(0)))
    thread.start()
    thread.join()
    assert [*seen, *levels(2), config.cutlass_tune_level] == [2, 3, 3, 3, 3, 2]
    assert levels.__name__ == "levels"


def test_a_decorated_test_case_has_the_preset():
    @tune.preset("quick")
    class Case(unittest.TestCase):
        def runTest(self):
            assert config.cutlass_tune_level == 1

    result = unittest.TestSuite([Case()]).run(unittest.TestResult())
    assert (result.testsRun, result.wasSuccessful(), config.cutlass_tune_level) == (1, True, 2)


def test_code_that_would_run_after_the_preset_has_ended_is_refused():
    async def coroutine():
        pass

    for late in (coroutine, lambda: (yield), type("TestPlain", (), {})):
        with pytest.raises(TypeError, match="put a `with` block"):
            tune.preset("ci")(late)


@pytest.mark.parametrize("name", ["CI", "", "missing.toml", None, 3, print])
def test_a_bad_name_fails_at_the_call(name):
    with pytest.raises(ValueError, match="one of ci, quick, default, thorough, or the path"):
        tune.preset(name)


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot be read: Is a directory"):
        tune.preset(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_changes_its_base(written, encoding, end):
    lines = ["format = 1", 'base = "ci"  # é', f'{CAP} = "None"', f"{SWIZZLES} = [1, 4]", ""]
    path = written(end.join(lines).encode(encoding))
    assert presets.load(path) == presets.load("ci") | {CAP: None, SWIZZLES: [1, 4]}


@pytest.mark.parametrize("name", ["é", "€", "модель", "显卡", "coding=cp1252 Größe"])
def test_a_short_file_in_utf_8_keeps_its_letters(name, written):
    path = written(f'{CACHE_DIR} = "/{name}"'.encode())
    assert presets.load(path)[CACHE_DIR] == f"/{name}"


def test_a_file_without_a_base_starts_from_the_defaults(written):
    assert presets.load(str(written(f"{LEVEL} = 4"))) == presets.load("default") | {LEVEL: 4}


@pytest.mark.parametrize("backends", ["ATen, cutlass", "CK,CKTILE,CUTEDSL", "ATEN,CUTILE"])
def test_backends_that_are_not_misspelt_are_passed_on(backends, written):
    assert presets.load(written(f'{BACKENDS} = "{backends}"'))[BACKENDS] == backends


def test_a_cache_directory_is_relative_to_the_file(written, tmp_path):
    with tune.preset(written(f'{CACHE_DIR} = "kernels"')):
        assert current_settings().cache_dir == tmp_path / "kernels"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("format = 2\nnovelty = 1", "has format 2, and this version reads format 1: upgrade"),
        ('format = "1"', "format must be 1; got '1'"),
        ('base = "other.toml"', "base must be one of ci, quick, default, thorough"),
        ('base = ["ci"]', "base must be one of"),
        ("level = 1", f"no key 'level'; did you mean {LEVEL}?"),
        ("cutlass_tune_colour = 1", "no key 'cutlass_tune_colour'; the keys are format, base"),
        (f"[settings]\n{LEVEL} = 1", "[settings] is a table"),
        (f"{LEVEL} = 9", f"{LEVEL} must be an integer from 0 to 4; got 9"),
        (f'{LEVEL} = "none"', f"{LEVEL} must be an integer from 0 to 4; got 'none'"),
        (f'{BACKENDS} = ["ATEN"]', f"{BACKENDS} must be a string of names"),
        (f'{BACKENDS} = "ATen, cutlas"', "names 'cutlas'; did you mean CUTLASS?"),
        (f'{BACKENDS} = "cuBLAS"', "names 'cuBLAS'; did you mean ATEN?"),
        (f"{ENABLED} = true", f"{ENABLED} cannot be part of a preset"),
        (f'{RECORD_FILE} = "x"', f"{RECORD_FILE} cannot be part of a preset"),
        (f"\n{CAP} = None", "not valid TOML: Invalid value (at line 2"),
        (f"{LEVEL} = 1".encode("utf-16-le"), "without a byte-order mark"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(written, content, cause):
    path = written(content)
    with pytest.raises(ValueError, match=r"mine\.toml: ") as refusal:
        tune.preset(path)
    assert cause in str(refusal.value)


def test_the_variable_gives_defaults_below_other_variables_and_assignments(written):
    output = run_python(
        """
        import json, threading, torch_cutlass_tune as tune
        from torch._inductor import config as c

        def show():
            values = c.cutlass_max_profiling_configs, c.cutlass_tune_level
            print(json.dumps([*values, c.max_autotune_gemm_backends, c.cutlass_tune_enabled]))

        thread = threading.Thread(target=show)
        thread.start()
        thread.join()
        with tune.preset("default"):
            show()
        c.cutlass_max_profiling_configs = 5
        show()
        """,
        TORCHINDUCTOR_CUTLASS_TUNE_PRESET=str(written(f'base = "ci"\n{BACKENDS} = "ATEN"')),
        TORCHINDUCTOR_CUTLASS_TUNE_LEVEL="4",
    )
    assert list(map(json.loads, output.splitlines())) == [
        [1, 4, "ATEN", False],
        [None, 2, "ATEN", False],
        [5, 4, "ATEN", False],
    ]


def test_a_bad_variable_spares_the_import_and_is_named_later():
    output = run_python(
        """
        import torch_cutlass_tune as tune
        from torch_cutlass_tune.config.snapshot import current_settings
        for function in (tune.enable, current_settings):
            try:
                function()
            except ValueError as error:
                print(error)
        """,
        TORCHINDUCTOR_CUTLASS_TUNE_PRESET="fast",
    )
    assert output.count(f"there is no 'fast' (from {presets.VARIABLE})") == 2


def tuned_afresh(cache_dir, device):
    """The decision for a layer that nothing is stored for, and a call of it."""
    torch.compiler.reset()
    tune.decisions(reset=True)
    shutil.rmtree(cache_dir / "decisions", ignore_errors=True)
    shapes = ((256, 512), (512, 512), (512,))
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    options = {"max_autotune": True, "fx_graph_cache": False, BACKENDS: "ATEN"}
    compiled = torch.compile(lambda x, w, b: F.linear(x, w, b).relu(), options=options)
    compiled(*inputs)
    (decision,) = tune.decisions()
    assert (decision.source, decision.winner, bool(decision.fused)) == ("tuned", "cutlass", True)
    return decision, lambda: compiled(*inputs)


@tune.preset("ci")
def test_ci_chooses_the_same_when_its_kernel_and_the_machine_are_slow(
    enabled, cache_dir, monkeypatch
):
    stand_in = StandIn(monkeypatch)
    first, _ = tuned_afresh(cache_dir, "cpu")
    stand_in.time_of = lambda candidate: 1000.0 if candidate == first.candidate else 1.0
    stand_in.host_us = 5000.0
    hours = itertools.count(step=3600)
    monkeypatch.setattr(deadline, "time", types.SimpleNamespace(monotonic=lambda: next(hours)))
    monkeypatch.setattr(deadline, "_spent_s", 0.0)  # so that those hours are forgotten
    assert tuned_afresh(cache_dir, "cpu")[0].candidate == first.candidate
    assert tune.stats().timings == 2


@pytest.mark.gpu
@tune.preset("ci")
def test_ci_picks_one_kernel_in_ten_tunings(enabled, cache_dir):
    picked = set()
    for _ in range(10):
        decision, call = tuned_afresh(cache_dir, "cuda")
        assert our_kernels_in(call) == {decision.candidate.kernel}
        picked.add(decision.candidate)
    assert (len(picked), tune.stats().timings) == (1, 10)
