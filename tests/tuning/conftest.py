from tests.lowering.conftest import lower, machine, stand_in  # noqa: F401
