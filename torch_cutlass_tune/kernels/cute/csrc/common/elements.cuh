// Conversions between float and the types that lie in memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/config.cuh"

namespace cutlass_tune {

// fp8 outputs. Each holds its bits.
enum class Fp8E4M3 : uint8_t {};
enum class Fp8E5M2 : uint8_t {};

// Two neighbouring elements in one register.
template <class Element>
struct Packed;

template <>
struct Packed<__nv_bfloat16> {
  CUTLASS_DEVICE static uint32_t from(float2 v) {
    const __nv_bfloat162 pair = __float22bfloat162_rn(v);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  CUTLASS_DEVICE static float2 widen(uint32_t bits) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
  }
};

template <>
struct Packed<__half> {
  CUTLASS_DEVICE static uint32_t from(float2 v) {
    const __half2 pair = __float22half2_rn(v);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  CUTLASS_DEVICE static float2 widen(uint32_t bits) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  }
};

// As in Triton and cuBLAS, a value beyond the range of fp8 becomes its largest finite one.
template <>
struct Packed<Fp8E4M3> {
  CUTLASS_DEVICE static uint32_t from(float2 v) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(v.y), "f"(v.x));
    return pair;
  }
};

template <>
struct Packed<Fp8E5M2> {
  CUTLASS_DEVICE static uint32_t from(float2 v) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(v.y), "f"(v.x));
    return pair;
  }
};

// The nearest value that a 16-bit type holds. For bfloat16 this is one instruction.
template <class Element>
CUTLASS_DEVICE float rounded(float x) {
  const uint32_t bits = Packed<Element>::from({0.0f, x});
  if constexpr (cute::is_same_v<Element, __nv_bfloat16>) return __uint_as_float(bits);
  return Packed<Element>::widen(bits).y;
}

}  // namespace cutlass_tune
