// The epilogue: out = alpha * accumulator + beta * bias, rounded once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "bias.cuh"
#include "pipeline.cuh"

namespace cutlass_tune {

// Two 16-bit elements in one register.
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

// Each warp stages its own 16 rows of a slab and stores them by TMA, so warps never wait for one
// another. Columns go out 64 at a time, and the rest of the tile in narrower pieces.
template <class C>
class Epilogue {
 public:
  CUTLASS_DEVICE Epilogue(const Params& p, char* buffers) : p_(p), buffers_(buffers) {}

  // `origin` is the first element of this warp's rows in the first slab.
  CUTLASS_DEVICE void store(const typename C::Accumulator& acc, const BiasReader<C>& bias,
                            const Tile& origin) {
    constexpr int kWide = C::kTileN / 64 * 64;
    constexpr int kTail = C::kTileN % 32 == 0 ? 32 : 16;
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      CUTLASS_PRAGMA_UNROLL
      for (int col = 0; col < kWide; col += 64) {
        store_piece<64>(p_.out, acc, bias, origin, slab, col);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int col = kWide; col < C::kTileN; col += kTail) {
        store_piece<kTail>(p_.out_tail, acc, bias, origin, slab, col);
      }
    }
  }

  // Shared memory must stay until TMA has read it.
  CUTLASS_DEVICE void drain() const {
    if (lane_id() == 0) cute::tma_store_wait<0>();
  }

 private:
  CUTLASS_DEVICE uint32_t combine(float x, float y, uint32_t bias) const {
    float2 v{p_.alpha * x, p_.alpha * y};
    if constexpr (C::kBias != BiasKind::None) {
      const float2 term = Packed<typename C::Element>::widen(bias);
      v = {fmaf(p_.beta, term.x, v.x), fmaf(p_.beta, term.y, v.y)};
    }
    return Packed<typename C::Element>::from(v);
  }

  template <int Cols>
  CUTLASS_DEVICE void store_piece(const cute::TmaDescriptor& map,
                                  const typename C::Accumulator& acc, const BiasReader<C>& bias,
                                  const Tile& origin, int slab, int col) {
    // For each 8 columns a lane holds a pair in one row, then a pair 8 rows below.
    uint32_t pairs[Cols / 4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Cols / 4; ++i) {
      const bool repeats = C::kBias == BiasKind::Row && i % 2 == 1;
      pairs[i] = repeats ? pairs[i - 1] : bias.pair(slab * 64 + i % 2 * 8, col / 8 + i / 2);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Cols / 4; ++i) {
      pairs[i] = combine(acc[slab][col / 2 + 2 * i], acc[slab][col / 2 + 2 * i + 1], pairs[i]);
    }

    if (lane_id() == 0) cute::tma_store_wait<C::kStoreBuffers - 1>();
    __syncwarp();
    char* buffer = buffers_ + next_ * kStoreBufferBytes;
    next_ = next_ + 1 == C::kStoreBuffers ? 0 : next_ + 1;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Cols / 16; ++i) {
      int at = (lane_id() % 16 * Cols + i * 16 + lane_id() / 16 * 8) * kElementBytes;
      at ^= (at >> 7 & (Cols / 8 - 1)) << 4;  // TMA's swizzle for lines of this width
      cute::SM90_U32x4_STSM_N::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2],
                                    pairs[4 * i + 3],
                                    *reinterpret_cast<cute::uint128_t*>(buffer + at));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane_id() == 0) {
      cute::SM90_TMA_STORE_3D::copy(&map, buffer, origin.col + col, origin.row + slab * 64,
                                    origin.batch);
      cute::tma_store_arrive();
    }
  }

  const Params& p_;
  char* buffers_;
  int next_ = 0;
};

}  // namespace cutlass_tune
