// A consumer: one warpgroup that multiplies stages into registers and stores finished tiles.
#pragma once

#include "common/main_loop.cuh"
#include "common/scheduler.cuh"

namespace cutlass_tune {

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
    multiply<C>(smem, ring, blocks, first_row, acc, [&] {
      if constexpr (C::kPingPong) {
        if (lane_id() == 0) smem.turn[group ^ 1].arrive();
        turn_phase ^= 1;
        ring.skip(blocks);  // the other warpgroup's tile
      }
    });
    epilogue.store(acc, inputs, origin);
  }
  if (lane_id() == 0) cute::tma_store_wait<0>();  // shared memory must stay until TMA has read it
}

}  // namespace cutlass_tune
