"""Finds the files of NVIDIA's pip packages."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .source import BuildError


def directory_in(package: str, file: str) -> tuple[Path, str]:
    """The directory in which a pip package has ``file``, and the package's version."""
    for distribution in metadata.distributions(name=package):
        for line in (distribution.read_text("RECORD") or "").splitlines():
            name = line.partition(",")[0]
            if name.endswith(f"/{file}"):
                directory = Path(str(distribution.locate_file(name.removesuffix(file))))
                if (directory / file).is_file():
                    return directory, f"{package} {distribution.version}"
    raise BuildError(f"the {package} package is missing: reinstall this package, on Linux")


@dataclass(frozen=True)
class Headers:
    """CUTLASS, and the CCCL that compiles it.

    Under CUDA 13, CUTLASS includes <cccl/cuda/...>, while those headers include <cuda/...>.
    """

    cutlass: Path
    cccl: Path
    version: str


def cutlass_headers() -> Headers:
    cutlass, cutlass_version = directory_in("nvidia-cutlass", "cute/config.hpp")
    cccl, cccl_version = directory_in("nvidia-cuda-cccl", "cuda/std/cstdint")
    return Headers(cutlass, cccl, f"{cutlass_version}, {cccl_version}")
