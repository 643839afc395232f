"""Holds a CUDA stream back, for a bounded time, while the host queues work on it."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterator

import torch

from ..kernels import driver
from ..system import devices

LIMIT_S = 0.1

# One thread waits until the host's counter has reached its ticket, or its time is up. It is PTX,
# which the driver compiles, since a machine may have only one of our two compilers.
_SYMBOL = "wait_for_host"
_PTX = b"""
.version 7.0
.target sm_80
.address_size 64

.visible .entry wait_for_host(.param .align 8 .b8 arguments[24]) {
  .reg .u64 %counter, %ticket, %end, %now, %seen;
  .reg .pred %waits;
  ld.param.u64 %counter, [arguments];
  ld.param.u64 %ticket, [arguments + 8];
  ld.param.u64 %end, [arguments + 16];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
again:
  ld.volatile.u64 %seen, [%counter];
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %waits, %seen, %ticket;
  setp.lt.and.u64 %waits, %now, %end, %waits;
  @%waits bra again;
  ret;
}
"""
_ARGUMENTS = struct.Struct("<3Q")


class Gate:
    """Raises ``LaunchError`` if the driver refuses. It must outlive the work behind it."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        function = driver.load_cubin(_PTX, _SYMBOL, self._index)
        self._kernel = driver.LoadedKernel(
            function, self._index, driver.ONE_THREAD, dependent=False
        )
        self._memory = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._counter = ctypes.c_uint64.from_address(self._memory.data_ptr())

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """What the block queues on the current stream starts when it ends, or after ``LIMIT_S``."""
        ticket, params = self._counter.value + 1, driver.new_params(_ARGUMENTS.size)
        _ARGUMENTS.pack_into(params, 0, self._memory.data_ptr(), ticket, int(LIMIT_S * 1e9))
        self._kernel.bind(params)(devices.current_stream(self._index))
        try:
            yield
        finally:
            self._counter.value = ticket
