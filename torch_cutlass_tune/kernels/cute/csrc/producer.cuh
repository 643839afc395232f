// The producer: one thread that keeps the ring full through TMA.
#pragma once

#include "pipeline.cuh"
#include "scheduler.cuh"

namespace cutlass_tune {

template <class C>
CUTLASS_DEVICE void produce(const typename C::Arguments& p, SharedStorage<C>& smem) {
  const Scheduler<C> scheduler(p);
  const int blocks = k_blocks<C>(p);
  RingPosition<C::kStages> ring{0, 1};  // phase 1 of a fresh barrier reads as complete

  for (unsigned item = scheduler.first(); item < scheduler.items(); item += scheduler.stride()) {
    const Tile tile = scheduler.tile(item);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < blocks; ++block, ring.next()) {
      smem.empty[ring.stage].wait(ring.phase);
      smem.full[ring.stage].arrive_and_expect_tx(p.stage_bytes);
      auto* full = reinterpret_cast<uint64_t*>(&smem.full[ring.stage]);
      const int k = block * C::kTileK;
      TileA<C>::load(p.a, full, smem.a[ring.stage], tile.row, k, tile.batch * p.a_batched,
                     scheduler.rank());
      TileB<C>::load(p.b, full, smem.b[ring.stage], tile.col, k, tile.batch * p.b_batched,
                     scheduler.rank());
      if constexpr (C::kProducts == 2) {
        TileB<C>::load(p.second_b(), full, smem.b[ring.stage], tile.col, k,
                       tile.batch * p.second_b_batched, scheduler.rank(), 1);
      }
    }
  }
  let_next_kernel_start();

  // A block must outlive its peer's last arrivals on its barriers.
  if constexpr (C::kClusterSize > 1) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < C::kStages; ++i, ring.next()) smem.empty[ring.stage].wait(ring.phase);
  }
}

}  // namespace cutlass_tune
