// One warpgroup's product of one tile: it multiplies the ring's stages into registers.
//
// `Storage` has the stages `a` and `b`, their layouts `Left` and `Right`, and their barriers.
#pragma once

#include "common/pipeline.cuh"
#include "common/work.cuh"

namespace cutlass_tune {

template <class Atom, class Sum, size_t... I>
CUTLASS_DEVICE void mma(uint64_t a, uint64_t b, Sum* acc, bool add, cute::index_sequence<I...>) {
  Atom::fma(a, b, acc[I]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Issues the MMAs of `Depth` elements of K as one batch. Without `add`, they overwrite `acc`.
template <class Math, class Storage, int Depth, int Slabs, int Registers>
CUTLASS_DEVICE void issue(const Storage& smem, int stage, int first_row, int first_k,
                          typename Math::Sum (&acc)[Slabs][Registers], bool add) {
  using Left = typename Storage::Left;
  using Right = typename Storage::Right;
  const uint64_t a = Left::descriptor(smem.a[stage]) + Left::offset(first_row, first_k);
  const uint64_t b = Right::descriptor(smem.b[stage]) + Right::offset(0, first_k);
  cute::warpgroup_arrive();
  CUTLASS_PRAGMA_UNROLL
  for (int k = 0; k < Depth; k += Math::kAtomK) {
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < Slabs; ++slab) {
      mma<typename Math::Atom>(a + Left::offset(slab * 64, k), b + Right::offset(0, k), acc[slab],
                               add || k > 0, cute::make_index_sequence<Registers>{});
    }
  }
  cute::warpgroup_commit_batch();
}

// Keeps the compiler from reading an accumulator before the wait for its MMAs.
template <class Sum, int Slabs, int Registers>
CUTLASS_DEVICE void fence(Sum (&acc)[Slabs][Registers]) {
  CUTLASS_PRAGMA_UNROLL
  for (auto& slab : acc) {
    CUTLASS_PRAGMA_UNROLL
    for (Sum& value : slab) cute::warpgroup_fence_operand(value);
  }
}

template <class Sum, int Slabs, int Registers>
CUTLASS_DEVICE void clear(Sum (&acc)[Slabs][Registers]) {
  CUTLASS_PRAGMA_UNROLL
  for (auto& slab : acc) {
    CUTLASS_PRAGMA_UNROLL
    for (Sum& value : slab) value = 0;
  }
}

// A main loop's `multiply` takes a stage for each of the work's blocks, and calls `issued` once its
// last MMA is under way. `kRegisters` of each thread hold sums.

// Keeps one stage's MMAs in flight while it issues the next one's. If it `Adds`, `acc` is kept.
template <class C, bool Adds = false>
struct PipelinedLoop {
  static constexpr int kRegisters = C::kSlabs * C::kSlabRegisters;

  template <class Storage, int Slabs, class Callback>
  CUTLASS_DEVICE static void multiply(const Params&, const Work& work, Storage& smem,
                                      RingPosition<C::kStages>& ring, int first_row,
                                      typename C::Sum (&acc)[Slabs][C::kSlabRegisters],
                                      Callback issued) {
    int in_flight = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
      smem.full[ring.stage].wait(ring.phase);
      const bool add = Adds || block > 0;
      issue<typename C::Math, Storage, C::kTileK>(smem, ring.stage, first_row, 0, acc, add);
      if (block > 0) {
        cute::warpgroup_wait<1>();
        smem.release(in_flight);
      }
      in_flight = ring.stage;
    }
    issued();
    cute::warpgroup_wait<0>();
    smem.release(in_flight);
    fence(acc);
  }
};

// The tensor cores add fp8 products with some 14 bits, so each 128 of K are summed on their own
// and then added in float32, times any scales. Meanwhile another warpgroup has the tensor cores.
template <class C>
struct PromotingLoop {
  static constexpr int kRegisters = (C::kSlabs + 1) * C::kSlabRegisters;

  template <class Storage, int Slabs, class Callback>
  CUTLASS_DEVICE static void multiply(const Params&, const Work& work, Storage& smem,
                                      RingPosition<C::kStages>& ring, int first_row,
                                      float (&acc)[Slabs][C::kSlabRegisters], Callback issued) {
    clear(acc);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
      smem.full[ring.stage].wait(ring.phase);
      promote_stage(smem, ring.stage, first_row, acc);
      smem.release(ring.stage);
    }
    issued();
  }

  template <class Storage, int Slabs>
  CUTLASS_DEVICE static void promote_stage(const Storage& smem, int stage, int first_row,
                                           float (&acc)[Slabs][C::kSlabRegisters]) {
    CUTLASS_PRAGMA_UNROLL
    for (int k = 0; k < C::kTileK; k += 128) {
      CUTLASS_PRAGMA_UNROLL
      for (int slab = 0; slab < Slabs; ++slab) {
        float part[1][C::kSlabRegisters];
        issue<typename C::Math, Storage, 128>(smem, stage, first_row + slab * 64, k, part, false);
        const auto factors = smem.scales[stage].factors(k / 128, first_row + slab * 64);
        cute::warpgroup_wait<0>();
        fence(part);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < C::kSlabRegisters; ++i) acc[slab][i] += part[0][i] * factors[i];
      }
    }
  }
};

}  // namespace cutlass_tune
