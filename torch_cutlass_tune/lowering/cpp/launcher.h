// Runs the launch plans of torch_cutlass_tune. It is copied into Inductor's C++ wrapper.
//
// A launch keeps nothing, so any thread and any instance of a model may make one at any time.
#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace {  // a process may hold the packages of several releases
namespace cutlass_tune {

[[maybe_unused]] int64_t floor_div(int64_t x, int64_t y) {
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}
[[maybe_unused]] int64_t floor_mod(int64_t x, int64_t y) { return x - y * floor_div(x, y); }

[[noreturn]] void fail(const std::string& message) {
  throw std::runtime_error("torch_cutlass_tune: " + message);
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(status, &name);
  fail(std::string(action) + " failed with " + name);
}

// A new thread has no context of its own.
struct InContext {
  explicit InContext(CUcontext context) { check(cuCtxPushCurrent(context), "using the GPU"); }
  ~InContext() {
    CUcontext popped;
    cuCtxPopCurrent(&popped);
  }
};

struct Kernel;
std::vector<const Kernel*> kernels;

struct Kernel {
  const char *symbol, *cubin;
  int capability;
  size_t place = kernels.size();

  Kernel(const char* symbol, const char* cubin, int capability)
      : symbol(symbol), cubin(cubin), capability(capability) {
    kernels.push_back(this);
  }
};

// All kernels on one device. They are never unloaded: a captured graph may launch them any time.
class Loaded {
 public:
  CUcontext context;
  std::vector<CUfunction> functions;

  explicit Loaded(int index) {
    check(cuInit(0), "starting the driver");
    check(cuDeviceGet(&device_, index), "finding the GPU");
    check(cuDevicePrimaryCtxRetain(&context, device_), "using the GPU");
    const InContext current(context);
    for (const Kernel* kernel : kernels) functions.push_back(load(*kernel));
  }

  static const Loaded& on(int index) {
    static std::mutex mutex;
    static std::map<int, Loaded> devices;
    const std::lock_guard<std::mutex> lock(mutex);
    return devices.try_emplace(index, index).first->second;
  }

 private:
  int attribute(CUdevice_attribute which) const {
    int value;
    check(cuDeviceGetAttribute(&value, which, device_), "asking about the GPU");
    return value;
  }

  CUfunction load(const Kernel& kernel) const {
    const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (capability != kernel.capability) {
      fail("this model was compiled for a GPU of sm_" + std::to_string(kernel.capability) +
           ", and this GPU is sm_" + std::to_string(capability) + ": compile it again on this one");
    }
    CUmodule module;
    CUfunction function;
    check(cuModuleLoadData(&module, kernel.cubin), "loading a kernel");
    check(cuModuleGetFunction(&function, module, kernel.symbol), "loading a kernel");
    const int most = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
          "loading a kernel");
    return function;
  }

  CUdevice device_;
};

// These are the records of plan.py, with a `Number` wherever that may have a formula.
struct Number {
  int64_t value;
  Number(int64_t value) : value(value) {}
};

struct Pointer {
  int tensor;
  Number offset;
  int alignment;
};

struct TensorMap {
  Pointer start;
  Number sizes[3], strides[2], box[3];
  int element_bytes;
  bool is_swizzled, tf32;
};

struct Geometry {
  Number grid[3], cluster[3], threads, shared_bytes;
};

using Tensors = std::initializer_list<AtenTensorHandle>;
using Sizes = std::initializer_list<int64_t>;

class Launch {
 public:
  template <size_t Bytes>
  Launch(Tensors tensors, const char (&scalars)[Bytes], int64_t workspace)
      : tensors_(tensors),
        device_(device_of(tensors.end()[-1])),
        loaded_(Loaded::on(device_)),
        current_(loaded_.context) {
    static_assert(Bytes - 1 <= sizeof(argument_));
    std::memcpy(argument_, scalars, Bytes - 1);
    if (workspace) allocate(workspace);
  }

  template <class Scalar>
  void set(int at, Scalar value) {
    std::memcpy(argument_ + at, &value, sizeof(value));
  }

  void set_pointer(int at, const Pointer& pointer) { set(at, address(pointer)); }

  void set_map(int at, const TensorMap& map) {
    void* start = address(map.start);
    if (!is_aligned_) return;
    const int bytes = map.element_bytes;
    cuuint64_t sizes[3], strides[2];
    cuuint32_t box[3], steps[3] = {1, 1, 1};
    for (int i = 0; i < 3; ++i) sizes[i] = map.sizes[i].value, box[i] = map.box[i].value;
    for (int i = 0; i < 2; ++i) strides[i] = map.strides[i].value * bytes;
    const int span = map.is_swizzled ? box[0] * bytes : 0;
    check(cuTensorMapEncodeTiled(
              reinterpret_cast<CUtensorMap*>(argument_ + at),
              map.tf32     ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
              : bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
              : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                           : CU_TENSOR_MAP_DATA_TYPE_UINT32,
              3, start, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              span == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
              : span == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
              : span == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                           : CU_TENSOR_MAP_SWIZZLE_NONE,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "making a tensor map");
  }

  // On torch's current stream. It does nothing if a tensor is less aligned than the kernel needs.
  bool run(const Kernel& kernel, const Geometry& geometry) {
    if (!is_aligned_) return false;
    const auto& [grid, cluster, threads, shared_bytes] = geometry;
    CUlaunchAttribute attributes[2] = {{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
                                       {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}};
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    auto& size = attributes[1].value.clusterDim;
    size.x = cluster[0].value, size.y = cluster[1].value, size.z = cluster[2].value;

    CUlaunchConfig config = {};
    config.gridDimX = grid[0].value, config.gridDimY = grid[1].value;
    config.gridDimZ = grid[2].value;
    config.blockDimX = threads.value, config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = shared_bytes.value;
    config.attrs = attributes;
    config.numAttrs = 1 + (size.x * size.y * size.z > 1);
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_get_current_cuda_stream(device_, reinterpret_cast<void**>(&config.hStream)));
    void* arguments[] = {argument_};
    check(cuLaunchKernelEx(&config, loaded_.functions[kernel.place], arguments, nullptr),
          "launching a kernel");
    return true;
  }

 private:
  static int device_of(AtenTensorHandle tensor) {
    int32_t index;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
    return index;
  }

  // From torch's allocator, which gives it to nothing else until the stream is done with it.
  void allocate(int64_t bytes) {
    int32_t type;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensors_.end()[-1], &type));
    const int64_t stride = 1;
    AtenTensorHandle memory;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
        1, &bytes, &stride, aoti_torch_dtype_uint8(), type, device_, &memory));
    workspace_ = torch::aot_inductor::RAIIAtenTensorHandle(memory);
  }

  void* address(const Pointer& pointer) {
    void* data;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(
        pointer.tensor < 0 ? workspace_.get() : tensors_.begin()[pointer.tensor], &data));
    const uintptr_t found = reinterpret_cast<uintptr_t>(data) + pointer.offset.value;
    is_aligned_ &= found % pointer.alignment == 0;
    return reinterpret_cast<void*>(found);
  }

  alignas(128) char argument_[16384];
  Tensors tensors_;
  int device_;
  const Loaded& loaded_;
  InContext current_;
  torch::aot_inductor::RAIIAtenTensorHandle workspace_;
  bool is_aligned_ = true;
};

}  // namespace cutlass_tune
}  // namespace
