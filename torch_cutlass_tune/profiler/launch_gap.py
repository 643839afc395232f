"""Shows the pause that a stream makes before an ordinary launch, and a CUDA graph does not.

It is about a microsecond. A dependent launch hides it, so in a stream ours would seem that much
further ahead of the library than they are in a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..kernels import driver
from ..system import devices

_ARGUMENT_BYTES = 640  # as a GEMM's, since the pause grows with them
_SYMBOL = "do_nothing"
_PTX = f"""
.version 7.8
.target sm_90
.address_size 64

.visible .entry {_SYMBOL}(.param .align 8 .b8 arguments[{_ARGUMENT_BYTES}]) {{
  griddepcontrol.wait;
  ret;
}}
""".encode()


def empty_launches(device: torch.device) -> list[Callable[[], None]]:
    """An ordinary and a dependent one on the current stream, if the GPU has both kinds."""
    if torch.cuda.get_device_capability(device) < (9, 0):
        return []
    function = driver.load_cubin(_PTX, _SYMBOL, device.index)
    kernels = (
        driver.LoadedKernel(function, device.index, driver.ONE_THREAD, dependent=dependent)
        for dependent in (False, True)
    )
    stream = devices.current_stream(device.index)
    return [functools.partial(k.bind(driver.new_params(_ARGUMENT_BYTES)), stream) for k in kernels]
