"""Ships the top-level configs/ inside the package. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["torch_cutlass_tune*"]), "torch_cutlass_tune.configs"],
    py_modules=["pytest_cutlass_tune"],
    package_dir={"torch_cutlass_tune.configs": "configs"},
    package_data={
        "torch_cutlass_tune": ["py.typed"],
        "torch_cutlass_tune.configs": ["*.csv", "*.toml"],
        "torch_cutlass_tune.kernels.collective": ["csrc/*.cuh"],
        "torch_cutlass_tune.kernels.cute": ["csrc/*/*.cuh"],
        "torch_cutlass_tune.lowering.cpp": ["*.h"],
        "torch_cutlass_tune.report": ["*.html"],
    },
    include_package_data=False,
)
