// A consumer: one warpgroup that multiplies stages into registers and stores finished tiles.
#pragma once

#include "common/main_loop.cuh"
#include "common/work.cuh"

namespace cutlass_tune {

// `warp` counts consumer warps from 0, and is uniform across the warp.
template <class C, class Scheduler, class MainLoop, class Epilogue>
CUTLASS_DEVICE void consume(const Params& p, SharedStorage<C>& smem, int warp) {
  static_assert(!(C::kPingPong && Scheduler::kSplitsK), "ping-pong needs works of one length");
  const Scheduler scheduler(p);
  const int whole = k_blocks<C>(p);
  const int group = warp / 4;
  const int first_row = C::kPingPong ? 0 : group * C::kConsumerRows;

  Epilogue epilogue(p, smem, warp);
  RingPosition<C::kStages> ring;
  uint32_t turn_phase = group == 0;  // the first warpgroup starts without being handed the turn
  auto at = scheduler.first();
  if (C::kPingPong && group == 1) {
    at = scheduler.next(at);
    ring.skip(whole);
  }

  for (; scheduler.has(at); at = scheduler.next(C::kPingPong ? scheduler.next(at) : at)) {
    const Work work = scheduler.work(at);
    Tile origin = work.tile;
    origin.row += first_row + warp % 4 * 16;
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    typename C::Accumulator acc = {};  // or these assemblers serialise the MMAs
#else
    typename C::Accumulator acc;
#endif

    if constexpr (Scheduler::kSplitsK) {
      MainLoop::multiply(p, work, smem, ring, first_row, acc, [] {});
      if (!scheduler.complete(at, warp, acc)) continue;
      auto inputs = epilogue.begin(origin);  // starts loads that only `store` waits for
      epilogue.store(acc, inputs, origin);
    } else {
      auto inputs = epilogue.begin(origin);
      if constexpr (C::kPingPong) smem.turn[group].wait(turn_phase);
      MainLoop::multiply(p, work, smem, ring, first_row, acc, [&] {
        if constexpr (C::kPingPong) {
          if (lane_id() == 0) smem.turn[group ^ 1].arrive();
          turn_phase ^= 1;
          ring.skip(whole);  // the other warpgroup's tile
        }
      });
      epilogue.store(acc, inputs, origin);
    }
  }
  if (lane_id() == 0) cute::tma_store_wait<0>();  // shared memory must stay until TMA has read it
}

}  // namespace cutlass_tune
