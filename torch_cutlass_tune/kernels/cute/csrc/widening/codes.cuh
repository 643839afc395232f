// Turns two narrow codes into two 16-bit floats in one register, exactly.
//
// An integer is put into the low bits of a float whose last bit is worth 1, and that float is then
// subtracted. Conversion instructions would be several times slower.
#pragma once

#include "common/elements.cuh"

namespace cutlass_tune {

// Arithmetic on both halves of a register, with one rounding.
template <class Element>
struct Pairs {
  using Pair = cute::conditional_t<cute::is_same_v<Element, __half>, __half2, __nv_bfloat162>;

  CUTLASS_DEVICE static uint32_t sub(uint32_t x, uint32_t y) { return bits(__hsub2(of(x), of(y))); }
  CUTLASS_DEVICE static uint32_t mul(uint32_t x, uint32_t y) { return bits(__hmul2(of(x), of(y))); }
  CUTLASS_DEVICE static uint32_t fma(uint32_t x, uint32_t y, uint32_t z) {
    return bits(__hfma2(of(x), of(y), of(z)));
  }

 private:
  CUTLASS_DEVICE static Pair of(uint32_t x) { return reinterpret_cast<const Pair&>(x); }
  CUTLASS_DEVICE static uint32_t bits(Pair x) { return reinterpret_cast<const uint32_t&>(x); }
};

// (x & Mask) ^ Flip. Given two constants, the compiler would make two instructions of it.
template <uint32_t Mask, uint32_t Flip>
CUTLASS_DEVICE uint32_t masked(uint32_t x) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(x), "n"(Mask), "n"(Flip));
  return result;
}

// These two take the two low bytes of a word.

struct Int8 {
  template <class Element>
  CUTLASS_DEVICE static uint32_t widen(uint32_t bytes) {
    const uint32_t apart = __byte_perm(bytes, 0, 0x4140);
    if constexpr (cute::is_same_v<Element, __half>) {
      return Pairs<Element>::sub(apart ^ 0x64806480, 0x64806480);  // 1152
    } else {
      // A bfloat16 has room for seven bits. The sign bit makes the 128 that is subtracted 256.
      return Pairs<Element>::sub(masked<0x007F007F, 0x43004300>(apart),
                                 masked<0x00800080, 0x43004300>(apart));
    }
  }
};

struct E4M3 {
  template <class Element>
  CUTLASS_DEVICE static uint32_t widen(uint32_t bytes) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes)));
    if constexpr (cute::is_same_v<Element, __half>) return halves;
    return Packed<Element>::from(Packed<__half>::widen(halves));
  }
};

// Bits 0 to 3 and 16 to 19 of a word, each less 8, as bfloat16.
CUTLASS_DEVICE uint32_t widen_nibbles(uint32_t word) {
  return Pairs<__nv_bfloat16>::sub(masked<0x000F000F, 0x43004300>(word), 0x43084308);  // 136
}

}  // namespace cutlass_tune
