// A GEMM for small outputs: few rows, as in decoding, or a long K, as in a weight's gradient.
//
// B is the MMAs' 64-row operand, so A may have as few as 16 rows. The blocks of a cluster share one
// tile, each with a part of K. The cluster's size arrives with the launch.
#pragma once

#include "common/main_loop.cuh"
#include "swapped/swapped_epilogue.cuh"

namespace cutlass_tune {

// What one block of the grid has to do: one tile, unless some SMs are reserved for other work.
template <class C>
class Share {
 public:
  int first_block, blocks;  // of K; the host sees to it that each block has some
  Tile tile;

  CUTLASS_DEVICE explicit Share(const SwappedParams& p)
      : along_m_((p.m - 1) / C::kTileM + 1),
        along_n_((p.n - 1) / C::kOutN + 1),
        items_(along_m_ * along_n_ * p.batch) {
    const unsigned all = (p.k - 1) / C::kTileK + 1;
    first_block = all * rank() / split();
    blocks = all * (rank() + 1) / split() - first_block;
    go_to(cute::cluster_id_in_grid().x);
  }

  CUTLASS_DEVICE bool is_last() const { return item_ + cute::cluster_grid_dims().x >= items_; }
  CUTLASS_DEVICE void next() { go_to(item_ + cute::cluster_grid_dims().x); }

 private:
  // Tiles that read the same columns of B run together.
  CUTLASS_DEVICE void go_to(unsigned item) {
    const unsigned column = item / along_m_, batch = column / along_n_;
    item_ = item;
    tile = {int(batch), int(item - column * along_m_) * C::kTileM,
            int(column - batch * along_n_) * C::kOutN};
  }

  unsigned along_m_, along_n_, items_, item_;
};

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

// Safe before the dependent-launch wait: if the kernel before writes B, it writes through L2.
// Half a ring gains a decode layer 4%. More holds up the loads when the kernel before is short, and
// so does any if several clusters ask for the same columns.
template <class C>
CUTLASS_DEVICE void prefetch_weights(const SwappedParams& p, const Share<C>& share) {
  CUTLASS_PRAGMA_NO_UNROLL
  for (int block = 0; block < min(share.blocks, C::kStages / 2); ++block) {
    const int k = (share.first_block + block) * C::kTileK;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kProducts; ++i) {
      SwappedStorage<C>::Left::prefetch(p.b[i], share.tile.col, k,
                                        share.tile.batch * p.b_batched[i]);
    }
  }
}

template <class C>
CUTLASS_DEVICE void produce_swapped(const SwappedParams& p, SwappedStorage<C>& smem,
                                    Share<C> share) {
  using Storage = SwappedStorage<C>;
  RingPosition<C::kStages> ring{0, 1};  // phase 1 of a fresh barrier reads as complete
  if (p.m <= C::kTileM && cute::elect_one_sync()) prefetch_weights(p, share);
  __syncwarp();
  sync_block<C>();  // the barriers are ready
  wait_for_previous_kernel();

  for (;; share.next()) {
    const Tile& tile = share.tile;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < share.blocks; ++block, ring.next()) {
      smem.empty[ring.stage].wait(ring.phase);
      if (!cute::elect_one_sync()) continue;
      smem.full[ring.stage].arrive_and_expect_tx(p.stage_bytes);
      auto* full = reinterpret_cast<uint64_t*>(&smem.full[ring.stage]);
      const int k = (share.first_block + block) * C::kTileK;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < C::kProducts; ++i) {
        Storage::Left::load(p.b[i], full, smem.a[ring.stage], tile.col, k,
                            tile.batch * p.b_batched[i], 0, i);
      }
      Storage::Right::load(p.a, full, smem.b[ring.stage], tile.row, k, tile.batch * p.a_batched, 0);
    }
    __syncwarp();
    if (share.is_last()) let_next_kernel_start();
    wait_for_all_sums<C>();
    wait_for_all_readers(share.is_last());
    if (share.is_last()) return;
  }
}

template <class C, class Program>
CUTLASS_DEVICE void consume_swapped(const SwappedParams& p, SwappedStorage<C>& smem, Share<C> share,
                                    int warp) {
  RingPosition<C::kStages> ring;
  if (threadIdx.x == 0) smem.init_barriers();
  if (threadIdx.x == 32) cute::prefetch_tma_descriptor(&p.a);
  __syncwarp();
  sync_block<C>();
  wait_for_previous_kernel();

  for (;; share.next()) {
    const SwappedEpilogue<C, Program> epilogue(p, smem.sums(), share.tile);
    epilogue.prefetch_sides();
    __syncwarp();
    typename C::Accumulator acc = {};  // or it keeps its registers through the epilogue
    multiply<C>(smem, ring, share.blocks, warp / 4 * 64, acc, [] {});
    cutlass::arch::NamedBarrier::sync(C::kConsumers, 0);  // no warp reads the stages any more
    epilogue.share(acc, warp);
    if (!share.is_last()) cutlass::arch::fence_view_async_shared();  // TMA writes there next
    wait_for_all_sums<C>();
    epilogue.store();
    __syncwarp();
    wait_for_all_readers(share.is_last());
    if (share.is_last()) return;
  }
}

template <class C, class Program>
CUTLASS_DEVICE void swapped_gemm(const SwappedParams& p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& smem = *reinterpret_cast<SwappedStorage<C>*>(shared_bytes);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < C::kConsumers / 32) {
    consume_swapped<C, Program>(p, smem, Share<C>(p), warp);
  } else {
    produce_swapped<C>(p, smem, Share<C>(p));
  }
}

}  // namespace cutlass_tune
