import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_cutlass_tune
from tests.build.fake_nvcc import FakeNvcc
from tests.helpers import memory_caching
from torch_cutlass_tune import config
from torch_cutlass_tune.build.nvcc_toolchain import find_nvcc
from torch_cutlass_tune.build.toolchain import find_toolchain
from torch_cutlass_tune.system import devices, journal

SHARED = ("binaries", "locks")

# The CPU stand-in's C++ compiles twice as fast unvectorised, and no process probes the CPU first.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
torch._inductor.config.cpp.vec_isa_ok = False

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run tests that take many minutes")
    parser.addoption("--uncached", action="store_true", help="turn torch's caching allocator off")


def pytest_collection_modifyitems(items):
    """The longest tests first and the shortest last, so that xdist's workers finish together."""
    items.sort(key=lambda item: {"offline": -1, "kernels": 1}.get(item.path.parent.name, 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes many minutes: run with --slow")
    if item.get_closest_marker("whole_card") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("takes most of the GPU's memory: run it without xdist")
    if item.get_closest_marker("gpu"):
        gpu = devices.gpu_of(torch.device("cuda", 0))
        if isinstance(gpu, str) or gpu.arch != "sm_90a":
            pytest.skip(f"needs a Hopper GPU: {gpu if isinstance(gpu, str) else gpu.name}")
    if item.get_closest_marker("gpu") or item.get_closest_marker("nvrtc"):
        missing = find_toolchain()
        if isinstance(missing, str):
            # CI is there to build kernels, so a skip would hide a broken install.
            (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    if item.get_closest_marker("nvcc") and isinstance(missing := find_nvcc(), str):
        pytest.skip(missing)


@pytest.fixture(scope="session")
def shared_cache(request, tmp_path_factory):
    """Binaries are named by content, so tests and runs can share them."""
    cache = getattr(request.config, "cache", None)
    directory = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
    for name in SHARED:
        (directory / name).mkdir(exist_ok=True)
    return directory


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, shared_cache, monkeypatch):
    """Each test starts with no decisions, no cached graphs and an empty journal."""
    directory = tmp_path / "cache"
    directory.mkdir()
    for name in SHARED:
        (directory / name).symlink_to(shared_cache / name)
    monkeypatch.setenv("TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR", str(directory))  # for children
    journal.decisions(reset=True)
    journal.stats(reset=True)
    journal.products(reset=True)
    journal.warn_once.cache_clear()
    with (
        config.patch(cutlass_tune_cache_dir=str(directory)),
        torch.compiler.config.patch(cache_key_tag=f"{tmp_path}{os.urandom(8).hex()}"),
    ):
        yield directory
    torch_cutlass_tune.disable()


@pytest.fixture(autouse=True)
def _allocator(request):
    is_off = request.config.getoption("--uncached") and request.node.get_closest_marker("gpu")
    with memory_caching(False) if is_off else contextlib.nullcontext():
        yield
    if is_off:
        torch.cuda.empty_cache()  # what captures took, which nothing else would give back


@pytest.fixture
def enabled():
    torch.compiler.reset()
    torch_cutlass_tune.enable()
    yield
    torch.compiler.reset()


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    """With a cache of its own, so that no other test meets what it builds."""
    private = tmp_path / "private"
    monkeypatch.setenv("TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR", str(private))
    with config.patch(cutlass_tune_cache_dir=str(private)):
        yield FakeNvcc(tmp_path, monkeypatch)
    find_nvcc.cache_clear()
