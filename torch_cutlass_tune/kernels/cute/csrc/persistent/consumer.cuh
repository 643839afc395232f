// A consumer: one warpgroup that multiplies stages into registers and stores finished tiles.
#pragma once

#include "common/main_loop.cuh"
#include "common/work.cuh"

namespace cutlass_tune {

// In ping-pong: the stages of the other warpgroup's tile.
template <class C, class Scheduler>
CUTLASS_DEVICE void pass_over(RingPosition<C::kStages>& ring, const Scheduler& scheduler,
                              typename Scheduler::Cursor at) {
  const int blocks = scheduler.blocks(at);
  ring.skip(C::kRouting == Routing::None ? blocks : __shfl_sync(~0u, blocks, 0));
}

// `warp` counts consumer warps from 0, and is uniform across the warp.
template <class C, class Scheduler, class MainLoop, class Epilogue>
CUTLASS_DEVICE void consume(const Params& p, SharedStorage<C>& smem, int warp) {
  static_assert(!(C::kPingPong && Scheduler::kSplitsK), "ping-pong takes whole tiles");
  const Scheduler scheduler(p);
  const int group = warp / 4;
  const int first_row = C::kPingPong ? 0 : group * C::kConsumerRows;

  Epilogue epilogue(p, smem, warp);
  RingPosition<C::kStages> ring;
  uint32_t turn_phase = group == 0;  // the first warpgroup starts without being handed the turn
  auto at = scheduler.first();
  if constexpr (C::kPingPong) {
    if (group == 1) {
      pass_over<C>(ring, scheduler, at);
      at = scheduler.next(at);
    }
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
          pass_over<C>(ring, scheduler, scheduler.next(at));
        }
      });
      epilogue.store(acc, inputs, origin);
    }
  }
  if (lane_id() == 0) cute::tma_store_wait<0>();  // shared memory must stay until TMA has read it
}

}  // namespace cutlass_tune
