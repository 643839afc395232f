// A consumer: one warpgroup that multiplies stages into registers and stores finished tiles.
#pragma once

#include "pipeline.cuh"
#include "scheduler.cuh"

namespace cutlass_tune {

template <class Atom, size_t... I>
CUTLASS_DEVICE void mma(uint64_t a, uint64_t b, float* acc, bool add, cute::index_sequence<I...>) {
  Atom::fma(a, b, acc[I]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Issues one stage's MMAs as one batch. The first of a tile overwrites the accumulator.
template <class C>
CUTLASS_DEVICE void multiply_stage(const SharedStorage<C>& smem, int stage, int first_row,
                                   typename C::Accumulator& acc, bool add) {
  const uint64_t a = TileA<C>::descriptor(smem.a[stage]) + TileA<C>::offset(first_row, 0);
  const uint64_t b = TileB<C>::descriptor(smem.b[stage]);
  cute::warpgroup_arrive();
  CUTLASS_PRAGMA_UNROLL
  for (int k = 0; k < C::kTileK; k += 16) {
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      mma<typename C::Atom>(a + TileA<C>::offset(slab * 64, k), b + TileB<C>::offset(0, k),
                            acc[slab], add || k > 0,
                            cute::make_index_sequence<C::kSlabRegisters>{});
    }
  }
  cute::warpgroup_commit_batch();
}

// `warp` counts consumer warps from 0, and is uniform across the warp.
template <class C, class Epilogue>
CUTLASS_DEVICE void consume(const typename C::Arguments& p, SharedStorage<C>& smem, int warp) {
  const Scheduler<C> scheduler(p);
  const int blocks = k_blocks<C>(p);
  const int group = warp / 4;
  const int first_row = C::kPingPong ? 0 : group * C::kConsumerRows;
  const unsigned stride = scheduler.stride() * (C::kPingPong ? 2 : 1);

  Epilogue epilogue(p, smem, warp);
  RingPosition<C::kStages> ring;
  uint32_t turn_phase = group == 0;  // the first warpgroup starts without being handed the turn
  unsigned item = scheduler.first();
  if (C::kPingPong && group == 1) {
    item += scheduler.stride();
    ring.skip(blocks);
  }

  for (; item < scheduler.items(); item += stride) {
    Tile origin = scheduler.tile(item);
    origin.row += first_row + warp % 4 * 16;
    auto inputs = epilogue.begin(origin);
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    typename C::Accumulator acc = {};  // or these assemblers serialise the MMAs
#else
    typename C::Accumulator acc;
#endif

    if constexpr (C::kPingPong) smem.turn[group].wait(turn_phase);
    int in_flight = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < blocks; ++block, ring.next()) {
      smem.full[ring.stage].wait(ring.phase);
      multiply_stage<C>(smem, ring.stage, first_row, acc, block > 0);
      if (block > 0) {
        cute::warpgroup_wait<1>();
        smem.release(in_flight);
      }
      in_flight = ring.stage;
    }
    if constexpr (C::kPingPong) {
      if (lane_id() == 0) smem.turn[group ^ 1].arrive();
      turn_phase ^= 1;
      ring.skip(blocks);  // the other warpgroup's tile
    }
    cute::warpgroup_wait<0>();
    smem.release(in_flight);

    CUTLASS_PRAGMA_UNROLL
    for (auto& slab : acc) {
      CUTLASS_PRAGMA_UNROLL
      for (float& value : slab) cute::warpgroup_fence_operand(value);
    }
    epilogue.store(acc, inputs, origin);
  }
  if (lane_id() == 0) cute::tma_store_wait<0>();  // shared memory must stay until TMA has read it
}

}  // namespace cutlass_tune
