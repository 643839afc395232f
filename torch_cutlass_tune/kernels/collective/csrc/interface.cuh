// The C interface of a kernel's library. library.py mirrors these structs.
//
// The library turns a call into the kernel's argument and geometry, and the caller launches it.
// Nothing here is kept between calls, so any thread may use it for any device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <new>

namespace cutlass_tune {

// In elements. A broadcast dimension has stride 0.
struct Strides {
  int64_t batch, row, column;
};

// out = alpha * (a @ b) + beta * bias
struct Call {
  void *a, *b, *bias, *out, *workspace;
  Strides a_strides, b_strides, bias_strides, out_strides;
  float alpha, beta;
  int batch, m, n, k;
  int swizzle, along_n, split, sms;
};

struct Plan {
  dim3 grid, cluster;
  int threads, shared_bytes;
  int64_t params_bytes, workspace_bytes;
};

}  // namespace cutlass_tune

#define CUTLASS_TUNE_EXPORT extern "C" __attribute__((visibility("default")))

// Instantiating CUTLASS is nearly all of a build, and nvcc does it twice: for the device and for
// the host. So each pass is shown only its own half of `Gemm`.
#ifdef __CUDA_ARCH__

#define CUTLASS_TUNE_LIBRARY(name, Gemm)                                          \
  extern "C" __global__ __launch_bounds__(                                        \
      Gemm::kThreads, 1) void name(const __grid_constant__ Gemm::Params params) { \
    extern __shared__ __align__(1024) char shared[];                              \
    Gemm::run(params, shared);                                                    \
  }

#else

// All need a current context. An int result is a cudaError_t.
#define CUTLASS_TUNE_LIBRARY(name, Gemm)                                                        \
  extern "C" __global__ __launch_bounds__(                                                      \
      Gemm::kThreads, 1) void name(const __grid_constant__ Gemm::Params params) {}              \
  CUTLASS_TUNE_EXPORT int cutlass_tune_function(cudaFunction_t* function) {                     \
    return cudaGetFuncBySymbol(function, reinterpret_cast<const void*>(name));                  \
  }                                                                                             \
  CUTLASS_TUNE_EXPORT void cutlass_tune_plan(const Call* call, Plan* plan) {                    \
    *plan = Gemm::plan(*call);                                                                  \
  }                                                                                             \
  CUTLASS_TUNE_EXPORT void cutlass_tune_params(const Call* call, void* params) {                \
    new (params) Gemm::Params(Gemm::params(*call));                                             \
  }                                                                                             \
  CUTLASS_TUNE_EXPORT int cutlass_tune_clear_workspace(const Call* call, cudaStream_t stream) { \
    return Gemm::clear_workspace(*call, stream);                                                \
  }

#endif
