"""The few calls into the CUDA driver that loading and launching a kernel take."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from .family import Launch, LaunchError
from .plan import Geometry, TensorMap

_MAP_ALIGNMENT = 128  # suits every driver

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_SWIZZLES = {
    **dict.fromkeys((0, 16), cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE),
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_TF32 = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_ELEMENTS = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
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
def sm_count(device: int, most: int | None = None) -> int:
    _primary_context(device)
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    count = int(_call(cu.cuDeviceGetAttribute, attribute, _call(cu.cuDeviceGet, device)))
    return min(count, most or count)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make torch's context for ``device`` current: a new thread, such as autograd's, has none."""
    _call(cu.cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        _call(cu.cuCtxPopCurrent)


@functools.cache
def load_cubin(cubin: bytes, symbol: str, device: int) -> int:
    """The handle of a function. It is never unloaded: a captured graph may launch it any time."""
    with on_device(device):
        module = _call(cu.cuModuleLoadData, cubin)
        return int(_call(cu.cuModuleGetFunction, module, symbol.encode()))


def new_params(size: int) -> ctypes.Array[ctypes.c_char]:
    """Zeroed memory for a kernel's argument, aligned for the tensor maps in it."""
    memory = ctypes.create_string_buffer(size + _MAP_ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)


ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1), threads=1, shared_bytes=0)


class LoadedKernel:
    """A loaded kernel of one argument, with its launch geometry.

    ``dependent`` asks for a programmatic dependent launch. That is a race unless the kernel itself
    waits for the one before it.
    """

    def __init__(self, function: int, device: int, geometry: Geometry, *, dependent: bool) -> None:
        self._function = cu.CUfunction(function)
        self._device = device
        self._config = functools.lru_cache(maxsize=64)(
            functools.partial(_launch_config, geometry, dependent)
        )
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with on_device(device):  # never lowered: other launches of the function may ask for more
            if _call(cu.cuFuncGetAttribute, limit, self._function) < geometry.shared_bytes:
                _call(cu.cuFuncSetAttribute, self._function, limit, geometry.shared_bytes)

    def bind(self, params: ctypes.Array[ctypes.c_char]) -> Launch:
        # A pointer to the one argument is the array that the driver wants, and keeps it alive.
        arguments = ctypes.pointer(params)

        def launch(stream: int) -> None:
            config, address = self._config(stream), ctypes.addressof(arguments)
            if cu.cuLaunchKernelEx(config, self._function, address, 0)[0] != _SUCCESS:
                # Only now pay for setting the context; any other cause fails again and is raised.
                with on_device(self._device):
                    _call(cu.cuLaunchKernelEx, config, self._function, address, 0)

        return launch


def _launch_config(geometry: Geometry, dependent: bool, stream: int) -> Any:
    attributes = []
    if dependent:
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if geometry.cluster != (1, 1, 1):
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = geometry.cluster
        attributes.append(cluster)

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
    config.sharedMemBytes = geometry.shared_bytes
    config.hStream = cu.CUstream(stream)
    if attributes:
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


def map_encoder(tensor_map: TensorMap) -> Callable[[int, int], None]:
    """It writes the descriptor to a destination, given the tensor's address and a context."""
    size, rank = tensor_map.element_bytes, len(tensor_map.sizes)
    kind = int(_TF32 if tensor_map.tf32 else _ELEMENTS[size])
    shape = (
        (ctypes.c_uint64 * rank)(*tensor_map.sizes),
        (ctypes.c_uint64 * (rank - 1))(*(size * stride for stride in tensor_map.strides)),
        (ctypes.c_uint32 * rank)(*tensor_map.box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(_SWIZZLES[size * tensor_map.box[0] * tensor_map.is_swizzled]),
        int(_PROMOTION),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )

    def encode(destination: int, address: int) -> None:
        if status := _encoder()(destination, kind, rank, address, *shape):
            raise LaunchError(f"cuTensorMapEncodeTiled failed with {cu.CUresult(status).name}")

    return encode
