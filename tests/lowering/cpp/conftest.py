import pytest
import torch

from tests.lowering.conftest import Machine


class CppMachine(Machine):
    """It runs a model whose wrapper is C++."""

    def __init__(self, stand_in=None, driver=None):
        super().__init__(stand_in)
        self.run = driver.run if driver else lambda model, *inputs: model(*inputs)

    def launched(self, model, *inputs):
        return super().launched(self.run, model, *inputs)


@pytest.fixture(params=["stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, enabled):
    needs = ("stand_in", "driver") if request.param == "stand_in" else ()
    machine = CppMachine(*map(request.getfixturevalue, needs))
    settings = {"max_autotune_gemm_backends": "CUTLASS", "cutlass_max_profiling_configs": 1}
    with torch._inductor.config.patch(**settings, shape_padding=False):
        yield machine
