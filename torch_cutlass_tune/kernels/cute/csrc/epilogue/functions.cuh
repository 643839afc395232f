// The functions that generated epilogues call, where CUDA's own are too slow or drop a NaN.
//
// Their errors are some 1e-6, far below a 16-bit rounding. tanh.approx is not used: its error of
// 2^-11 is all that would be left of 1 + tanh(x) in a GELU's tail.
#pragma once

#include "common/elements.cuh"

namespace cutlass_tune {

#define CUTLASS_TUNE_UNARY(name, instruction) \
  CUTLASS_DEVICE float name(float x) {        \
    asm(instruction " %0, %0;" : "+f"(x));    \
    return x;                                 \
  }
#define CUTLASS_TUNE_BINARY(name, instruction)          \
  CUTLASS_DEVICE float name(float x, float y) {         \
    asm(instruction " %0, %0, %1;" : "+f"(x) : "f"(y)); \
    return x;                                           \
  }

CUTLASS_TUNE_UNARY(power_of_two, "ex2.approx.f32")
CUTLASS_TUNE_UNARY(flushed_power_of_two, "ex2.approx.ftz.f32")
CUTLASS_TUNE_UNARY(flushed_reciprocal, "rcp.approx.ftz.f32")
CUTLASS_TUNE_UNARY(square_root, "sqrt.approx.f32")
CUTLASS_TUNE_BINARY(quotient, "div.full.f32")
CUTLASS_TUNE_BINARY(minimum, "min.NaN.f32")
CUTLASS_TUNE_BINARY(maximum, "max.NaN.f32")

// An accumulator's value. Those of integer MMAs hold an int32's bits.
CUTLASS_DEVICE float as_float(float sum) { return sum; }
CUTLASS_DEVICE float as_float(uint32_t sum) { return float(int(sum)); }

// 1 / (1 + 2^x).
CUTLASS_DEVICE float logistic(float x) {
  return flushed_reciprocal(1.0f + flushed_power_of_two(x));
}

CUTLASS_DEVICE float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float series = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
  return square < 0.015625f ? series : fmaf(-2.0f, logistic(x * 2.88539008f), 1.0f);
}

// 1 + erf(x), within 2e-7. The polynomial is a minimax fit of log2(erfc(t)) / t, and falls without
// bound beyond the fitted range, so it needs no clamp.
CUTLASS_DEVICE float one_plus_erf(float x) {
  constexpr float kTerms[] = {2.35272447e-4f, -8.23378436e-4f, -1.81780503e-3f, 2.91094163e-2f,
                              -0.148838845f,  -0.918349275f,   -1.62791263f};
  const float t = fabsf(x);
  float sum = -1.97238952e-5f;
  CUTLASS_PRAGMA_UNROLL
  for (float term : kTerms) sum = fmaf(sum, t, term);
  const float tail = flushed_power_of_two(sum * t);
  return x < 0 ? tail : 2.0f - tail;
}

}  // namespace cutlass_tune
