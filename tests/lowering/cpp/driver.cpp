// A CUDA driver without a GPU. It hands each launch to Python.
#include <cuda.h>

#include <cstdint>
#include <cstring>

extern "C" {

void (*on_launch)(const char* symbol, const int64_t* geometry, const void* argument);
int major;

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice*, int) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char**) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
int32_t aoti_torch_get_current_cuda_stream(int32_t, void**) { return 0; }

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  const bool is_whole = std::memcmp(image, "\177ELF\0007\"'\\\n\377", 11) == 0;  // as in driver.py
  return is_whole ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* symbol) {
  *function = CUfunction(symbol);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? major : 0;
  return CUDA_SUCCESS;
}

// Its map is just these arguments.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t, void* start,
                                const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill) {
  const uint64_t words[16] = {uint64_t(start), sizes[0], sizes[1], sizes[2], strides[0], strides[1],
                              box[0],          box[1],   box[2],   type,     swizzle,    promotion};
  std::memcpy(map, words, sizeof(words));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const int64_t geometry[] = {config->gridDimX,
                              config->numAttrs > 1 ? config->attrs[1].value.clusterDim.x : 1,
                              config->blockDimX, config->sharedMemBytes};
  on_launch(reinterpret_cast<const char*>(function), geometry, arguments[0]);
  return CUDA_SUCCESS;
}
}
