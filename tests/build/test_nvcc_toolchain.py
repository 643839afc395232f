import pytest

from torch_cutlass_tune.build import nvcc_toolchain
from torch_cutlass_tune.build.nvcc_toolchain import find_nvcc

pytestmark = pytest.mark.nvrtc  # for CUTLASS's headers


@pytest.fixture
def bare(fake_nvcc, monkeypatch, tmp_path):
    """A machine with no nvcc anywhere."""
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nvcc_toolchain, "_USUAL_TOOLKIT", tmp_path / "usual")
    monkeypatch.setattr(nvcc_toolchain, "directory_in", lambda *_: (tmp_path / "pip", ""))
    return fake_nvcc


def test_without_nvcc_the_remedy_names_the_drivers_release(bare):
    bare.set_driver((12, 4))
    assert find_nvcc().startswith("nvcc was not found: install a CUDA toolkit from 12.0 to 12.x")


def test_an_nvcc_that_is_too_new_for_the_driver_is_passed_over(bare, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(bare.install("13.0.1").parent.parent))
    bare.set_driver((12, 4))
    assert "is CUDA 13.0.1, which is too new for the driver" in find_nvcc()

    monkeypatch.setenv("PATH", str(bare.install("12.9.0").parent))
    for driver, release in (((12, 4), (12, 9)), ((13, 0), (13, 0)), (None, (13, 0))):
        bare.set_driver(driver)
        assert find_nvcc().release == release


def test_blackwell_needs_a_later_nvcc(fake_nvcc):
    fake_nvcc.use("12.4.1")
    assert find_nvcc("sm_90a").release == (12, 4)
    assert "too old: install a CUDA toolkit from 12.8" in find_nvcc("sm_100a")


def test_a_missing_host_compiler_is_named(fake_nvcc, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", "no-such-g++")
    assert "no-such-g++, does not run: install g++" in find_nvcc()


def test_nvccs_own_flags_are_part_of_the_toolchain(fake_nvcc, monkeypatch):
    plain = find_nvcc().version
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-allow-unsupported-compiler")
    assert find_nvcc.__wrapped__().version != plain
