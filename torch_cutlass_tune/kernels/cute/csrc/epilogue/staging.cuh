// A piece of the output in shared memory: a warp's 16 rows of `Cols` columns, as TMA lays them out.
//
// For each 8 columns a lane holds a pair in one row, then a pair 8 rows below. Registers are in
// that order, which is the accumulator's.
#pragma once

#include "common/elements.cuh"

namespace cutlass_tune {

template <class Element, int Cols>
struct Staged {
  static constexpr int kLineBytes = Cols * sizeof(Element);
  static constexpr int kBytes = 16 * kLineBytes;
  static constexpr bool kWide = sizeof(Element) == 4, kByMatrices = sizeof(Element) == 2;
  static constexpr int kRegisters = kWide ? Cols / 2 : Cols / 4;
  using Registers = uint32_t[kRegisters];
  static_assert(kLineBytes <= 128);

  CUTLASS_DEVICE static float2 get(const Registers& r, int pair) {
    if constexpr (kWide) {
      return {__uint_as_float(r[2 * pair]), __uint_as_float(r[2 * pair + 1])};
    } else {
      return Packed<Element>::widen(r[pair]);
    }
  }

  CUTLASS_DEVICE static void set(Registers& r, int pair, float2 v) {
    if constexpr (kWide) {
      r[2 * pair] = __float_as_uint(v.x);
      r[2 * pair + 1] = __float_as_uint(v.y);
    } else {
      r[pair] = Packed<Element>::from(v);
    }
  }

  CUTLASS_DEVICE static void write(const Registers& r, char* buffer) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRegisters; i += kWide ? 2 : kByMatrices ? 4 : 1) {
      char* at = buffer + place(i);
      if constexpr (kWide) {
        *reinterpret_cast<uint2*>(at) = {r[i], r[i + 1]};
      } else if constexpr (kByMatrices) {
        cute::SM90_U32x4_STSM_N::copy(r[i], r[i + 1], r[i + 2], r[i + 3],
                                      *reinterpret_cast<cute::uint128_t*>(at));
      } else {
        *reinterpret_cast<uint16_t*>(at) = r[i];
      }
    }
  }

  CUTLASS_DEVICE static void read(Registers& r, const char* buffer) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRegisters; i += kWide ? 2 : 4) {
      const char* at = buffer + place(i);
      if constexpr (kWide) {
        const uint2 pair = *reinterpret_cast<const uint2*>(at);
        r[i] = pair.x;
        r[i + 1] = pair.y;
      } else {
        asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[i]), "=r"(r[i + 1]), "=r"(r[i + 2]), "=r"(r[i + 3])
                     : "r"(cute::cast_smem_ptr_to_uint(at))
                     : "memory");
      }
    }
  }

  // The 16 bytes that start `byte` bytes into the piece, were its lines not swizzled.
  CUTLASS_DEVICE static uint4 chunk(const char* buffer, int byte) {
    return *reinterpret_cast<const uint4*>(buffer + swizzled(byte));
  }

 private:
  CUTLASS_DEVICE static int swizzled(int at) { return at ^ (at >> 7 & (kLineBytes / 16 - 1)) << 4; }

  // The address that this lane gives for the access that starts at register `i`.
  CUTLASS_DEVICE static int place(int i) {
    const int pair = kWide ? i / 2 : i;
    const int row = kByMatrices ? lane_id() % 16 : lane_id() / 4 + pair % 2 * 8;
    const int col = kByMatrices ? i * 4 + lane_id() / 16 * 8 : pair / 2 * 8 + lane_id() % 4 * 2;
    return swizzled((row * Cols + col) * int(sizeof(Element)));
  }
};

}  // namespace cutlass_tune
