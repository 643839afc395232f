// A GEMM for small outputs: few rows, as in decoding, or a long K, as in a weight's gradient.
//
// B is the MMAs' 64-row operand, so A may have as few as 16 rows. The blocks of a cluster share one
// tile, each with a part of K. The cluster's size arrives with the launch.
#pragma once

#include "common/main_loop.cuh"
#include "common/terms.cuh"
#include "common/work.cuh"
#include "swapped/swapped_config.cuh"

namespace cutlass_tune {

// Unlike __syncthreads, it may be reached at different places in the code.
template <class C>
CUTLASS_DEVICE void sync_block() {
  cutlass::arch::NamedBarrier::sync(C::kConsumers + 32, 1);
}

// Called by every warp, once the consumers have written their sums.
template <class C>
CUTLASS_DEVICE void wait_for_all_sums() {
  if (split() == 1) return sync_block<C>();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // The barrier's own release would also wait for global memory.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
#else
  cute::cluster_sync();
#endif
}

// Called by every warp: a block's sums must stay until its peers have read them.
CUTLASS_DEVICE void wait_for_all_readers(bool is_last) {
  if (!is_last) return cute::cluster_sync();
  if (split() == 1) return;
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// `weight` is the matrix of B that the tile takes.
template <class C>
CUTLASS_DEVICE void load_weights(const typename C::Arguments& p, SwappedStorage<C>& smem, int stage,
                                 const Tile& tile, int k, int weight) {
  auto* full = reinterpret_cast<uint64_t*>(&smem.full[stage]);
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kWeights<C>; ++i) {
    const int col = tile.col << C::kAlternates;
    SwappedStorage<C>::Left::load(p, full, smem.a[stage], col, k, weight * p.b_batched[i], i);
  }
}

// Asks TMA for one block of a tile, or for the rest of one that `has_weights`.
template <class C>
CUTLASS_DEVICE void load_stage(const typename C::Arguments& p, SwappedStorage<C>& smem, int stage,
                               const Tile& tile, int k, int weight, bool has_weights) {
  using Right = typename SwappedStorage<C>::Right;
  auto* full = reinterpret_cast<uint64_t*>(&smem.full[stage]);
  char *a = smem.b[stage], *b = smem.a[stage];
  if (!has_weights) {
    smem.full[stage].arrive_and_expect_tx(p.stage_bytes);
    if (load_term<C, Right, PlainWeights::Layout<C>>(p, full, a, b, tile, k, 0)) return;
    load_weights(p, smem, stage, tile, k, weight);
  }
  Right::load(p.a, full, a, tile.row, k, tile.batch * p.a_batched, 0);
}

// Before the dependent-launch wait, starts on half a ring of weights, and says how many stages it
// has asked for. Steady weights go there, and others only into L2, through which the kernel before
// would write them. That gains a decode layer 4%. More holds up the loads when that kernel is
// short, and so does any if several clusters ask for the same columns.
template <class C>
CUTLASS_DEVICE int start_early(const Params& p, SwappedStorage<C>& smem, const Work& work) {
  const bool may_start = C::kRouting != Routing::Picked && p.m <= C::kTileM;
  const int blocks = may_start ? min(work.k_blocks, C::kStages / 2) : 0;
  const bool loads = p.is_steady && C::kTerms == 0;
  auto k = [&](int block) { return (work.first_k_block + block) * C::kTileK; };
  if (!loads && cute::elect_one_sync()) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < blocks; ++block) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < C::kProducts; ++i) {
        const int batch = work.tile.batch * p.b_batched[i];
        SwappedStorage<C>::Left::prefetch(p, work.tile.col, k(block), batch, i);
      }
    }
  }
  __syncwarp();
  sync_block<C>();  // the barriers are ready
  if (loads && cute::elect_one_sync()) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < blocks; ++block) {
      smem.full[block].arrive_and_expect_tx(p.stage_bytes);
      load_weights(p, smem, block, work.tile, k(block), work.tile.batch);
    }
  }
  __syncwarp();
  return loads ? blocks : 0;
}

template <class C, class Scheduler>
CUTLASS_DEVICE void produce_swapped(const typename C::Arguments& p, SwappedStorage<C>& smem,
                                    Scheduler scheduler) {
  RingPosition<C::kStages> ring{0, 1};  // phase 1 of a fresh barrier reads as complete
  constexpr bool kPicks = C::kRouting == Routing::Picked;
  int early = start_early<C>(p, smem, scheduler.work);
  wait_for_previous_kernel();

  for (;; scheduler.next(), early = 0) {
    const Tile& tile = scheduler.work.tile;
    int weight = tile.batch;
    if constexpr (kPicks) weight = static_cast<const int*>(p.routes)[tile.batch];
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < scheduler.work.k_blocks; ++block, ring.next()) {
      smem.empty[ring.stage].wait(ring.phase);
      const int index = scheduler.work.first_k_block + block;
      if (cute::elect_one_sync()) {
        load_stage(p, smem, ring.stage, tile, index * C::kTileK, weight, block < early);
      }
      if constexpr (StageScales<C>::kLoaders) {
        auto* full = reinterpret_cast<uint64_t*>(&smem.full[ring.stage]);
        smem.scales[ring.stage].load(p, lane_id(), tile, index, full);
      }
    }
    __syncwarp();
    if (scheduler.is_last()) let_next_kernel_start();
    wait_for_all_sums<C>();
    wait_for_all_readers(scheduler.is_last());
    if (scheduler.is_last()) return;
  }
}

template <class C, class Scheduler, class MainLoop, class Epilogue>
CUTLASS_DEVICE void consume_swapped(const Params& p, SwappedStorage<C>& smem, Scheduler scheduler,
                                    int warp) {
  RingPosition<C::kStages> ring;
  if (threadIdx.x == 0) smem.init_barriers();
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&p.a);
    prefetch_term_maps<C>(p);
  }
  __syncwarp();
  sync_block<C>();
  wait_for_previous_kernel();

  for (;; scheduler.next()) {
    const Epilogue epilogue(p, smem.sums(), scheduler.work.tile);
    epilogue.prefetch_sides();
    __syncwarp();
    typename C::Accumulator acc = {};  // or it keeps its registers through the epilogue
    MainLoop::multiply(p, scheduler.work, smem, ring, warp / 4 * 64, acc, [] {});
    cutlass::arch::NamedBarrier::sync(C::kConsumers, 0);  // no warp reads the stages any more
    epilogue.share(acc, warp);
    if (!scheduler.is_last()) cutlass::arch::fence_view_async_shared();  // TMA writes there next
    wait_for_all_sums<C>();
    epilogue.store();
    __syncwarp();
    epilogue.conclude_rows();
    wait_for_all_readers(scheduler.is_last());
    if (scheduler.is_last()) return;
  }
}

template <class C, class Scheduler, class MainLoop, class Epilogue>
CUTLASS_DEVICE void swapped_gemm(const Params& p) {
  auto& smem = shared<SwappedStorage<C>>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < C::kConsumers / 32) {
    consume_swapped<C, Scheduler, MainLoop, Epilogue>(p, smem, Scheduler(p), warp);
  } else {
    produce_swapped<C>(p, smem, Scheduler(p));
  }
}

}  // namespace cutlass_tune
