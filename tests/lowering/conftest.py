import pytest
from torch._inductor import config as inductor

from .fake_cuda import lower  # noqa: F401
from .stand_in import StandIn


@pytest.fixture
def stand_in(enabled, monkeypatch):
    with inductor.patch(
        max_autotune_gemm_backends="ATEN", cutlass_max_profiling_configs=3, shape_padding=False
    ):
        yield StandIn(monkeypatch)
