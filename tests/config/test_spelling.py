import inspect
import re
import sys

import pytest
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.offline.commands import COMMAND, in_new_process, invoke
from torch_cutlass_tune.config import presets
from torch_cutlass_tune.config.schema import SETTINGS

PREFIX = "TORCHINDUCTOR_CUTLASS_"
MISSPELT, WARNING = f"{PREFIX}TUNE_LEVLE", f"did you mean {PREFIX}TUNE_LEVEL?"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        (MISSPELT, "TUNE_LEVEL"),
        (f"{PREFIX}TUNE_CACHE", "TUNE_CACHE_DIR"),
        (f"{PREFIX}TUNE_ENABLE", "TUNE_ENABLED"),
        (f"{PREFIX}TUNE_PRESETS", "TUNE_PRESET"),
        (f"{PREFIX}TUNE_TIME_LIMIT", "TUNE_TIME_LIMIT_S"),
        (f"{PREFIX}TUNE_SWIZZLE_VALUES", "SWIZZLE_VALUES"),
        (f"{PREFIX}TUNELEVEL", "TUNE_LEVEL"),
        (f"{PREFIX}TUNING_LEVEL", "TUNE_LEVEL"),
        (f"{PREFIX}LEVEL", "TUNE_LEVEL"),
        (f"{PREFIX}MAX_PROFILING_CONFIG", "MAX_PROFILING_CONFIGS"),
        (f"{PREFIX}MAX_CONFIGS", "MAX_PROFILING_CONFIGS"),
        (f"{PREFIX}SWIZZLES", "SWIZZLE_VALUES"),
        ("TORCHINDUCTOR_CUTLAS_TUNE_LEVEL", "TUNE_LEVEL"),
        ("TORCH_INDUCTOR_CUTLASS_TUNE_LEVEL", "TUNE_LEVEL"),
        ("torchinductor_cutlass_tune_level", "TUNE_LEVEL"),
        ("CUTLASS_TUNE_LEVEL", "TUNE_LEVEL"),
    ],
)
def test_a_misspelt_variable_gets_one_warning_with_the_nearest_name(
    name, meant, monkeypatch, caplog
):
    monkeypatch.setenv(name, "1")
    tune.enable()
    tune.enable()
    (message,) = caplog.messages
    assert message == f"{name} is not a setting, and is ignored; did you mean {PREFIX}{meant}?"


def test_only_the_misspelt_one_among_ours_and_torchs_is_named(monkeypatch, caplog):
    torchs = re.findall(r'"(TORCHINDUCTOR_\w+)"', inspect.getsource(inductor))
    assert f"{PREFIX}ENABLED_OPS" in torchs
    tune.enable()  # imports what reads torch's variables
    ours = [setting.variable for setting in SETTINGS.values()]
    others = ["TORCHINDUCTOR_CACHE_DIR", "CUTLASS_PATH", "CUTLASS_CACHE_DIR", presets.VARIABLE]
    for name in (*torchs, *ours, *others, MISSPELT):
        monkeypatch.setenv(name, "1")
    tune.enable()
    assert [message.split()[0] for message in caplog.messages] == [MISSPELT]


def test_a_command_warns(monkeypatch, caplog):
    monkeypatch.setenv(MISSPELT, "1")
    invoke("cache")
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize("start", [[sys.executable], [*COMMAND, "run"]], ids=["python", "run"])
def test_a_script_that_the_environment_enables_warns_once(start, tmp_path):
    (script := tmp_path / "script.py").write_text("import torch_cutlass_tune")
    result = in_new_process(*start, script, **{MISSPELT: 1, f"{PREFIX}TUNE_ENABLED": 1})
    assert result.stderr.count(WARNING) == 1
