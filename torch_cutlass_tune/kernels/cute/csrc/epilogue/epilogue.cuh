// The plain epilogue: out = alpha * accumulator + beta * bias, rounded once.
#pragma once

#include "epilogue/bias.cuh"
#include "common/pipeline.cuh"
#include "epilogue/staging.cuh"

namespace cutlass_tune {

// Each warp stages its own 16 rows of a slab and stores them by TMA, so warps never wait for one
// another. Columns go out 64 at a time, and the rest of the tile in narrower pieces.
template <class C, class Element>
class Epilogue {
 public:
  CUTLASS_DEVICE static void prefetch_maps(const Params& p) {
    cute::prefetch_tma_descriptor(&p.out);
    if constexpr (C::kTileN % 64 != 0) cute::prefetch_tma_descriptor(&p.out_tail);
  }

  CUTLASS_DEVICE Epilogue(const Params& p, SharedStorage<C>& smem, int warp)
      : p_(p), buffers_(smem.store[warp][0]) {}

  // Before the main loop. `origin` is the first element of this warp's rows in the first slab.
  CUTLASS_DEVICE BiasReader<C> begin(const Tile& origin) const { return {p_, origin}; }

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

 private:
  CUTLASS_DEVICE uint32_t combine(float x, float y, uint32_t bias) const {
    float2 v{p_.alpha * x, p_.alpha * y};
    if constexpr (C::kBias != BiasKind::None) {
      const float2 term = Packed<Element>::widen(bias);
      v = {fmaf(p_.beta, term.x, v.x), fmaf(p_.beta, term.y, v.y)};
    }
    return Packed<Element>::from(v);
  }

  template <int Cols>
  CUTLASS_DEVICE void store_piece(const cute::TmaDescriptor& map,
                                  const typename C::Accumulator& acc, const BiasReader<C>& bias,
                                  const Tile& origin, int slab, int col) {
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
    Staged<Element, Cols>::write(pairs, buffer);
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
