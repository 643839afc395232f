import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import run_python
from torch_cutlass_tune import config
from torch_cutlass_tune.config import entries
from torch_cutlass_tune.config.schema import SETTINGS
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.settings import Search

FAMILIES = "cutlass_tune_families"
CAP, SWIZZLES = "cutlass_max_profiling_configs", "cutlass_swizzle_values"


@pytest.fixture(autouse=True)
def _assignments_are_undone():
    yield
    for name in (CAP, SWIZZLES, "cutlass_tune_enabled"):
        entries.unassign(name)


@pytest.mark.parametrize("threads", [1, 37])
def test_compile_threads_bounds_the_builds(threads):
    with inductor.patch(compile_threads=threads):
        assert current_settings().build_jobs == threads


def test_defaults():
    assert config.cutlass_max_profiling_configs is None
    assert config.cutlass_swizzle_values == [2]
    assert config.cutlass_tune_enabled is False


@pytest.mark.parametrize(("writer", "reader"), [(config, inductor), (inductor, config)])
def test_both_modules_hold_one_value(writer, reader):
    writer.cutlass_max_profiling_configs = 8
    assert reader.cutlass_max_profiling_configs == 8
    with writer.patch(cutlass_swizzle_values=[4, 1, 4]), writer.patch(CAP, None):
        assert reader.cutlass_swizzle_values == [4, 1, 4]
        assert (current_settings().search.cap, current_settings().search.swizzles) == (None, (1, 4))
    with mock.patch.object(writer, CAP, 3):
        assert reader.cutlass_max_profiling_configs == 3
    assert (reader.cutlass_max_profiling_configs, reader.cutlass_swizzle_values) == (8, [2])


BAD = [
    *((CAP, value, "None or an integer of 0 or more") for value in (-1, "8", 2.5, True)),
    *((SWIZZLES, value, "1, 2, 4 and 8") for value in ([3], [], "2", 2, [2, "4"], [True], None)),
    *((FAMILIES, v, "'cute' and 'collective'") for v in ([], "cute", ["cutlass"], [["cute"]])),
    *(("cutlass_tune_level", value, "0 to 4") for value in (-1, 5, "2", True, None)),
    *(("cutlass_tune_max_refine_iters", value, "0 or more") for value in (-1, 1.5, None)),
    *(("cutlass_tune_on_miss", value, "'fallback' or 'error'") for value in ("raise", [], None)),
    *(("cutlass_tune_fuse_epilogues", value, "False or 'always'") for value in ("never", 2, None)),
    *(
        (f"cutlass_tune_{name}", value, "True or False")
        for name in ("basin_probes", "runoff", "stock_fallback")
        for value in (2, "off", None)
    ),
    *(
        (f"cutlass_tune_{name}", value, "seconds")
        for name in ("time_limit_s", "total_time_limit_s")
        for value in (-1, "5", True, float("nan"))
    ),
    ("cutlass_tune_enabled", "yes", "True or False"),
    *(("cutlass_tune_cache_dir", value, "path") for value in ("", 3)),
]


@pytest.mark.parametrize(("name", "value", "valid"), BAD)
def test_a_bad_value_is_refused_where_it_is_written_and_nothing_changes(name, value, valid):
    before = getattr(inductor, name)
    for module in (config, inductor):
        with pytest.raises(ValueError, match=f"{name} must be .*{valid}"):
            setattr(module, name, value)
        with pytest.raises(ValueError, match=name):
            module.patch({"max_autotune": True, name: value}).__enter__()
    assert getattr(inductor, name) == before
    assert not inductor.max_autotune


def test_a_bad_value_in_compile_options_is_refused():
    with pytest.raises(Exception, match="cutlass_swizzle_values must be"):
        torch.compile(torch.neg, options={SWIZZLES: [3]})(torch.ones(1))


def test_a_list_edited_into_a_bad_one_is_refused_at_compile_time():
    config.cutlass_swizzle_values.append(3)
    with pytest.raises(ValueError, match=SWIZZLES):
        current_settings()


@pytest.mark.parametrize(
    "text",
    ["cute,collective", " collective, cute ", '["cute", "collective"]', "['collective','cute']"],
)
def test_families_are_read_however_a_list_is_written(text, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CUTLASS_TUNE_FAMILIES", text)
    with config.patch(FAMILIES, SETTINGS[FAMILIES].initial()):
        assert current_settings().search.families == ("collective", "cute")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("level", "3", 3),
        ("basin_probes", "0", False),
        ("max_refine_iters", "0", 0),
        ("runoff", "False", False),
        ("time_limit_s", "2.5", 2.5),
        ("total_time_limit_s", "600", 600),
        ("stock_fallback", "0", False),
        ("on_miss", "Error", "error"),
        ("fuse_epilogues", "Always", "always"),
        ("fuse_epilogues", "0", False),
    ],
)
def test_each_search_setting_is_read_from_the_environment(name, text, value, monkeypatch):
    setting = SETTINGS[f"cutlass_tune_{name}"]
    monkeypatch.setenv(setting.variable, text)
    with config.patch(setting.name, setting.initial()):
        settings = current_settings()
    assert getattr(settings.search if hasattr(settings.search, name) else settings, name) == value


def test_a_misspelt_setting_is_refused():
    with pytest.raises(AttributeError, match="the settings are cutlass_max_profiling_configs"):
        config.cutlass_swizzles = [2]


def test_enable_and_disable_are_idempotent_and_overwrite_nothing():
    config.cutlass_max_profiling_configs = 5
    before = inductor.get_config_copy()
    for _ in range(2):
        tune.enable()
        changed = {k for k, v in inductor.get_config_copy().items() if v != before[k]}
        assert changed - {entries.FINGERPRINT} == {"cutlass_tune_enabled"}
    for _ in range(2):
        tune.disable()
        assert config.cutlass_tune_enabled is False


def test_enable_yields_to_the_users_own_value(caplog):
    config.cutlass_tune_enabled = False
    tune.enable()
    assert config.cutlass_tune_enabled is False
    assert "cutlass_tune_enabled turns it off" in caplog.text


def test_disable_also_undoes_an_assignment():
    config.cutlass_tune_enabled = True
    tune.disable()
    assert config.cutlass_tune_enabled is False


def test_a_finished_patch_is_not_mistaken_for_the_users_value():
    with inductor.patch(cutlass_tune_enabled=True), inductor.patch(cutlass_tune_always=True):
        pass
    tune.enable(always=True)
    assert config.cutlass_tune_enabled is True
    assert config.cutlass_tune_always is True


def test_the_environment_gives_the_defaults(tmp_path):
    output = run_python(
        """
        import json, torch_cutlass_tune as tune
        from torch._inductor import config
        tune.enable()
        names = ["max_profiling_configs", "swizzle_values", "tune_enabled", "tune_cache_dir"]
        print(json.dumps([getattr(config, f"cutlass_{name}") for name in names]))
        """,
        TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS="7",
        TORCHINDUCTOR_CUTLASS_SWIZZLE_VALUES="1, 4",
        TORCHINDUCTOR_CUTLASS_TUNE_ENABLED="0",
        TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR=str(tmp_path),
    )
    assert json.loads(output) == [7, [1, 4], False, str(tmp_path)]


def test_a_bad_environment_variable_is_named():
    output = run_python(
        """
        import torch_cutlass_tune as tune
        try:
            tune.enable()
        except ValueError as error:
            print(error)
        """,
        TORCHINDUCTOR_CUTLASS_SWIZZLE_VALUES="two",
    )
    assert "1, 2, 4 and 8; got 'two' (from TORCHINDUCTOR_CUTLASS_SWIZZLE_VALUES)" in output


def test_the_cache_directory_may_be_relative_or_under_home():
    for given, meant in (("~/k", Path.home() / "k"), (Path("k"), Path.cwd() / "k")):
        with config.patch(cutlass_tune_cache_dir=given):
            assert current_settings().cache_dir == meant


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("group", ["cuda", "cutlass"])
def test_in_tree_settings_apply_while_ours_are_at_their_defaults(group):
    assert getattr(inductor, group).cutlass_max_profiling_swizzle_options == [1, 2, 4, 8]
    assert current_settings().search.swizzles == (2,)
    theirs = {
        f"{group}.{CAP}": 3,
        f"{group}.cutlass_max_profiling_swizzle_options": [4],
        f"{group}.cutlass_op_allowlist_regex": "pingpong",
        f"{group}.cutlass_op_denylist_regex": "_2x1_",
    }
    with inductor.patch(theirs):
        assert current_settings().search == Search(3, (4,), "pingpong", "_2x1_")
        with inductor.patch({CAP: 5, SWIZZLES: [8]}):
            assert (current_settings().search.cap, current_settings().search.swizzles) == (5, (8,))


@pytest.mark.parametrize(("key", "value"), [(CAP, -1), ("cutlass_op_denylist_regex", "(")])
def test_a_bad_in_tree_value_is_refused_by_its_own_name(key, value):
    with (
        inductor.patch({f"cutlass.{key}": value}),
        pytest.raises(ValueError, match=f"cutlass.{key}"),
    ):
        current_settings()


def test_any_other_in_tree_setting_gets_one_warning(caplog):
    current_settings()
    with inductor.patch({"cutlass.cutlass_instantiation_level": "3333"}):
        current_settings()
        current_settings()
    (warning,) = [r.getMessage() for r in caplog.records if r.name == "torch_cutlass_tune"]
    assert "cutlass.cutlass_instantiation_level" in warning


@pytest.mark.parametrize("is_on", [False, True])
def test_a_compile_subprocess_can_apply_the_config_that_it_is_sent(is_on):
    with config.patch(cutlass_tune_enabled=is_on, cutlass_max_profiling_configs=7):
        sent = pickle.dumps(inductor.save_config_portable())
    output = run_python(
        f"""
        import pickle
        from torch._inductor import config
        with config.patch(pickle.loads({sent!r})):
            print(getattr(config, "cutlass_max_profiling_configs", "stock"))
        """
    )
    assert output.strip() == ("7" if is_on else "stock")
