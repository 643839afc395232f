"""Names this package's code and toolchain, so that nothing cached outlives a change to them."""

from __future__ import annotations

import functools
from pathlib import Path

from .build.toolchain import find_toolchain
from .files import digest


@functools.cache
def sources() -> str:
    root = Path(__file__).parent
    paths = (path for pattern in ("*.py", "*.cuh") for path in root.rglob(pattern))
    return digest({path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths})


def toolchain() -> str:
    found = find_toolchain()
    return "none" if isinstance(found, str) else found.version
