"""What torch knows about a device."""

from __future__ import annotations

import torch

from .problem import Gpu


def gpu_of(device: torch.device) -> Gpu | str:
    """The GPU behind ``device``, or why there is none to tune on."""
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device.type}, not on an NVIDIA GPU"
    if not torch.cuda.is_available():
        return "no CUDA GPU is available"
    card = torch.cuda.get_device_properties(device)
    arch = f"sm_{card.major}{card.minor}{'a' if card.major >= 9 else ''}"
    return Gpu(card.name, arch, card.multi_processor_count, card.L2_cache_size)


def current_stream(index: int) -> int:
    """The handle of torch's current stream on a device."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator raises a type of its own; the driver and cuBLAS say it in words."""
    signs = ("CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
