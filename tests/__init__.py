import pytest

pytest.register_assert_rewrite(
    "tests.helpers", "tests.kernels.harness", "tests.lowering.fusion.checks"
)
