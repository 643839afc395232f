import pytest

from tests.cli.test_cli import invoke
from tests.helpers import H100
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.problem import REFERENCE_GPUS, Gpu
from torch_cutlass_tune.system import devices

pytestmark = pytest.mark.nvrtc


@pytest.fixture
def report_on(monkeypatch, fake_nvcc):
    def report_on(gpu):
        monkeypatch.setattr(devices, "gpu_of", lambda device: gpu)
        result = invoke("doctor")
        assert result.exit_code == 0, result.exception
        table, verdict = result.stdout.split("\n\n")
        return dict(line.split(maxsplit=1) for line in table.splitlines()), verdict

    return report_on


def test_it_shows_everything_that_tuning_needs(report_on):
    rows, verdict = report_on(H100)
    assert list(rows) == ["GPU", "driver", "torch", "headers", "NVRTC", "nvcc", "cache"]
    assert all(rows[name].startswith("ok") for name in ("GPU", "headers", "NVRTC", "nvcc", "cache"))
    assert "cute family is in use" in verdict
    assert "collective family can be added to cutlass_tune_families" in verdict


def test_each_thing_that_is_missing_has_a_remedy(report_on, fake_nvcc, monkeypatch):
    fake_nvcc.use(None)
    current_settings().cache_dir.write_text("a file, where a directory is needed")
    monkeypatch.setattr("torch_cutlass_tune.cli.doctor.driver_release", lambda: (11, 8))
    rows, verdict = report_on(REFERENCE_GPUS["sm_80"])
    for name, remedy in (
        ("driver", "upgrade it"),
        ("nvcc", "install a CUDA toolkit"),
        ("cache", "set cutlass_tune_cache_dir"),
    ):
        assert rows[name].startswith("MISSING")
        assert remedy in rows[name]
    assert "cute family does not run on this GPU" in verdict
    assert "collective family cannot be built without nvcc" in verdict


def test_no_gpu_and_an_old_one(report_on):
    assert "without a GPU" in report_on("no CUDA GPU is available")[1]
    assert "use a GPU of sm_90a" in report_on(Gpu("Tesla T4", "sm_75", 40, 2**22))[0]["GPU"]


def test_an_nvcc_that_runs_but_cannot_build(report_on, fake_nvcc):
    script = fake_nvcc.install("13.0.1")
    failure = "sys.exit('host_config.h:1:2: error: #error -- unsupported GNU version!')"
    script.write_text(script.read_text().replace('note("start")', failure))
    assert "name an older one in NVCC_CCBIN" in report_on(H100)[0]["nvcc"]
