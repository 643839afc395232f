// The producers: one thread that keeps the ring full through TMA, and others for what TMA cannot.
#pragma once

#include "common/pipeline.cuh"
#include "common/terms.cuh"
#include "experts/gather.cuh"
#include "persistent/grid.cuh"

namespace cutlass_tune {

// Brings the start of the first tile's operands into L2. That is safe before the dependent-launch
// wait: if the kernel before writes them, it writes through L2. Within one output matrix, the
// clusters that need the same operand tile divide its blocks. Asking for more than two, or for the
// same ones from all, was no faster when the kernel before is short.
template <class C, class Scheduler>
CUTLASS_DEVICE void prefetch_first_blocks(const typename C::Arguments& p,
                                          const Scheduler& scheduler, const Work& work) {
  using G = Grid<C>;
  const Tile& tile = work.tile;
  const unsigned blocks = min(work.k_blocks, 2);
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned block = tile.row / G::kItemRows; block < blocks; block += G::rows(p)) {
    const int k = (work.first_k_block + block) * C::kTileK;
    TileB<C>::prefetch(p.b, tile.col, k, tile.batch * p.b_batched, G::rank());
    if constexpr (C::kProducts == 2) {
      TileB<C>::prefetch(p.second_b, tile.col, k, tile.batch * p.second_b_batched, G::rank());
    }
  }
  const Sharer sharer = scheduler.sharer_of_a(tile);
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned block = sharer.rank; block < blocks; block += sharer.count) {
    const int k = (work.first_k_block + block) * C::kTileK;
    TileA<C>::prefetch(p.a, tile.row, k, tile.batch * p.a_batched, G::rank());
  }
}

// Asks TMA for one block of a work.
template <class C>
CUTLASS_DEVICE void load_stage(const typename C::Arguments& p, SharedStorage<C>& smem, int stage,
                               const Work& work, int k) {
  const Tile tile = for_loads<C>(p, work.tile);
  const int rank = Grid<C>::rank();
  const int batch = C::kRouting == Routing::Rows ? work.tile.expert : tile.batch;
  int of_a = tile.batch * p.a_batched, of_b = batch * p.b_batched;
  if constexpr (C::kRouting == Routing::Depth) of_a = of_b = work.group_k;

  smem.full[stage].arrive_and_expect_tx(p.stage_bytes);
  auto* full = reinterpret_cast<uint64_t*>(&smem.full[stage]);
  if (load_term<C, TileA<C>, TileB<C>>(p, full, smem.a[stage], smem.b[stage], tile, k, rank))
    return;
  if constexpr (!C::kGathers) TileA<C>::load(p.a, full, smem.a[stage], tile.row, k, of_a, rank);
  TileB<C>::load(p.b, full, smem.b[stage], tile.col << C::kAlternates, k, of_b, rank);
  if constexpr (kWeights<C> == 2) {
    TileB<C>::load(p.second_b, full, smem.b[stage], tile.col, k, batch * p.second_b_batched, rank,
                   1);
  }
}

// Called by thread 0, or by the whole warpgroup if it gathers. `work` is this block's first.
template <class C, class Scheduler>
CUTLASS_DEVICE void produce(const typename C::Arguments& p, SharedStorage<C>& smem,
                            const Scheduler& scheduler, Work work) {
  RingPosition<C::kStages> ring{0, 1};  // phase 1 of a fresh barrier reads as complete
  [[maybe_unused]] Gather<C> gather;

  for (auto at = scheduler.first();; work = scheduler.work(at)) {
    if constexpr (C::kGathers) gather.begin(p, work.tile);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
      smem.empty[ring.stage].wait(ring.phase);
      const int k = work.first_k + (work.first_k_block + block) * C::kTileK;
      if (!C::kGathers || threadIdx.x == 0) load_stage(p, smem, ring.stage, work, k);
      if constexpr (C::kGathers) gather.load(p, &smem.full[ring.stage], smem.a[ring.stage], k);
    }
    at = scheduler.next(at);
    if (!scheduler.has(at)) break;
  }
  if constexpr (C::kGathers) wait_for_copies();
  let_next_kernel_start();

  // A block must outlive its peer's last arrivals on its barriers.
  if constexpr (C::kClusterSize > 1) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < C::kStages; ++i, ring.next()) smem.empty[ring.stage].wait(ring.phase);
  }
}

template <class C, class Scheduler>
CUTLASS_DEVICE void produce_scales(const Params& p, SharedStorage<C>& smem,
                                   const Scheduler& scheduler, Work work) {
  RingPosition<C::kStages> ring{0, 1};
  for (auto at = scheduler.first();; work = scheduler.work(at)) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
      smem.empty[ring.stage].wait(ring.phase);
      auto& scales = smem.scales[ring.stage];
      scales.load(p, threadIdx.x - 32, work.tile, work.first_k_block + block,
                  &smem.full[ring.stage]);
    }
    at = scheduler.next(at);
    if (!scheduler.has(at)) break;
  }
  wait_for_copies();
}

}  // namespace cutlass_tune
