"""What torch knows about a device."""

from __future__ import annotations

import torch

from ..core.problem import Gpu

reserved_sms = torch._C._get_sm_carveout_experimental
"""PyTorch's SM carve-out, or ``None``."""

reserve_sms = torch._C._set_sm_carveout_experimental


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def own(local_rank: int) -> torch.device:
    """Makes a rank's GPU current. Ranks take turns on fewer cards, or each is shown only one."""
    device = torch.device("cuda", local_rank % max(1, count()))
    if count():
        torch.cuda.set_device(device)
    return device


def gpu_of(device: torch.device) -> Gpu | str:
    """The GPU behind ``device``, or why there is none to tune on."""
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device.type}, not on an NVIDIA GPU"
    if not torch.cuda.is_available():
        return "no CUDA GPU is available"
    card = torch.cuda.get_device_properties(device)
    arch = f"sm_{card.major}{card.minor}{'a' if card.major >= 9 else ''}"
    reserved = reserved_sms() or 0
    sms = max(1, card.multi_processor_count - reserved)
    bytes_per_us = 2 * card.memory_clock_rate / 1000 * card.memory_bus_width / 8  # kHz, and bits
    return Gpu(card.name, arch, sms, card.L2_cache_size, bytes_per_us)


def gpu_in_use() -> Gpu | None:
    """The current one, if this process has started CUDA."""
    gpu = gpu_of(torch.device("cuda")) if torch.cuda.is_initialized() else None
    return gpu if isinstance(gpu, Gpu) else None


def identity(device: torch.device) -> str:
    """Names the card itself, which another process may know by another index."""
    return str(torch.cuda.get_device_properties(device).uuid)


def claim(name: str) -> torch.device:
    """Makes the card of that identity current, with a context. ``RuntimeError`` if it cannot."""
    torch.cuda.init()
    for index in range(torch.cuda.device_count()):
        if identity(device := torch.device("cuda", index)) == name:
            torch.cuda.set_device(device)
            torch.cuda.synchronize()
            return device
    raise RuntimeError(f"GPU {name} is not visible to a new process; see CUDA_VISIBLE_DEVICES")


def current_stream(index: int) -> int:
    """The handle of torch's current stream on a device."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator raises a type of its own; the driver and cuBLAS say it in words."""
    signs = ("CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
