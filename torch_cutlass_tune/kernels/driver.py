"""The few calls into the CUDA driver that loading and launching a cubin take."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from .family import LaunchError

TENSOR_MAP_BYTES = 128
"""Its size, and an alignment that suits every driver."""

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_SWIZZLES = {
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B


def _call(function: Any, *args: Any) -> Any:
    status, *values = function(*args)
    if status != _SUCCESS:
        raise LaunchError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


@functools.cache
def _primary_context(device: int) -> Any:
    _call(cu.cuInit, 0)
    return _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device))


@functools.cache
def sm_count(device: int) -> int:
    _primary_context(device)
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return int(_call(cu.cuDeviceGetAttribute, attribute, _call(cu.cuDeviceGet, device)))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make torch's context for ``device`` current: a new thread, such as autograd's, has none."""
    _call(cu.cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        _call(cu.cuCtxPopCurrent)


@functools.cache
def _load(cubin: bytes, symbol: str, shared_bytes: int, device: int) -> Any:
    # Never unloaded: a captured graph may launch the function at any later time.
    with on_device(device):
        module = _call(cu.cuModuleLoadData, cubin)
        function = _call(cu.cuModuleGetFunction, module, symbol.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


class Kernel:
    """A loaded kernel with its launch geometry. It starts by programmatic dependent launch."""

    def __init__(
        self,
        cubin: bytes,
        symbol: str,
        device: int,
        *,
        blocks: int,
        threads: int,
        cluster_size: int,
        shared_bytes: int,
    ) -> None:
        self._function = _load(cubin, symbol, shared_bytes, device)
        self._device = device
        self._config = functools.lru_cache(maxsize=64)(
            functools.partial(_launch_config, blocks, threads, cluster_size, shared_bytes)
        )

    def launch(self, arguments: int, stream: int) -> None:
        """``arguments`` is the address of an array of pointers to the kernel's arguments."""
        config = self._config(stream)
        if cu.cuLaunchKernelEx(config, self._function, arguments, 0)[0] != _SUCCESS:
            # Only now pay for setting the context; any other cause fails again and is raised.
            with on_device(self._device):
                _call(cu.cuLaunchKernelEx, config, self._function, arguments, 0)


def _launch_config(
    blocks: int, threads: int, cluster_size: int, shared_bytes: int, stream: int
) -> Any:
    dependent = cu.CUlaunchAttribute()
    dependent.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    attributes = [dependent]
    if cluster_size > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = cluster_size, 1, 1
        attributes.append(cluster)

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream)
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


@functools.cache
def _encoder() -> Any:
    # cuda-bindings' wrapper writes into a struct that lacks the alignment the driver asks for.
    encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
    pointer, number = ctypes.c_void_p, ctypes.c_uint32
    encode.argtypes = [pointer, number, number, *[pointer] * 5, *[number] * 4]
    return encode


class TensorMapShape:
    """All of a TMA descriptor for 16-bit elements but its address. Dimensions are innermost first.

    ``strides`` are those of the outer dimensions, in elements. The box's inner size sets the
    shared-memory swizzle. Reads outside ``sizes`` give zeros, and writes there are dropped.
    """

    def __init__(self, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        rank = len(sizes)
        self._kind = (int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16), rank)
        self._geometry = (
            (ctypes.c_uint64 * rank)(*sizes),
            (ctypes.c_uint64 * (rank - 1))(*(2 * stride for stride in strides)),
            (ctypes.c_uint32 * rank)(*box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(_SWIZZLES[2 * box[0]]),
            int(_PROMOTION),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

    def encode(self, destination: int, address: int) -> None:
        """Write the descriptor of the tensor at ``address``. Needs a current context."""
        status = _encoder()(destination, *self._kind, address, *self._geometry)
        if status != 0:
            raise LaunchError(f"cuTensorMapEncodeTiled failed with {cu.CUresult(status).name}")
