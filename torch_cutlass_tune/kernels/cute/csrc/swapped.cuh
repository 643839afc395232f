// A GEMM for small outputs: few rows, as in decoding, or a long K, as in a weight's gradient.
//
// B is the MMAs' 64-row operand, so A may have as few as 16 rows. The blocks of a cluster share one
// tile, each with a part of K. The cluster's size arrives with the launch.
#pragma once

#include "main_loop.cuh"
#include "swapped_epilogue.cuh"

namespace cutlass_tune {

// What one block of the grid has to do.
template <class C>
struct Share {
  unsigned split, along_m, along_n, items;
  int first_block, blocks;  // of K; the host sees to it that each block has some

  CUTLASS_DEVICE explicit Share(const SwappedParams& p)
      : split(cute::cluster_shape().x),
        along_m((p.m - 1) / C::kTileM + 1),
        along_n((p.n - 1) / C::kOutN + 1),
        items(along_m * along_n * p.batch) {
    const unsigned all = (p.k - 1) / C::kTileK + 1, rank = cute::block_rank_in_cluster();
    first_block = all * rank / split;
    blocks = all * (rank + 1) / split - first_block;
  }

  CUTLASS_DEVICE static unsigned first() { return cute::cluster_id_in_grid().x; }
  CUTLASS_DEVICE static unsigned stride() { return cute::cluster_grid_dims().x; }

  // Tiles that read the same columns of B run together.
  CUTLASS_DEVICE Tile tile(unsigned item) const {
    const unsigned column = item / along_m, batch = column / along_n;
    return {int(batch), int(item - column * along_m) * C::kTileM,
            int(column - batch * along_n) * C::kOutN};
  }
};

// Safe before the dependent-launch wait: if the kernel before writes B, it writes through L2.
template <class C>
CUTLASS_DEVICE void prefetch_weights(const SwappedParams& p, const Share<C>& share) {
  const Tile tile = share.tile(share.first());
  CUTLASS_PRAGMA_NO_UNROLL
  for (int block = 0; block < min(share.blocks, p.prefetch_blocks); ++block) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kProducts; ++i) {
      SwappedStorage<C>::Left::prefetch(p.b[i], tile.col, (share.first_block + block) * C::kTileK,
                                        tile.batch * p.b_batched[i]);
    }
  }
}

template <class C>
CUTLASS_DEVICE void load_tile(const SwappedParams& p, SwappedStorage<C>& smem,
                              const Share<C>& share, const Tile& tile,
                              RingPosition<C::kStages>& ring) {
  using Storage = SwappedStorage<C>;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int block = 0; block < share.blocks; ++block, ring.next()) {
    smem.empty[ring.stage].wait(ring.phase);
    smem.full[ring.stage].arrive_and_expect_tx(p.stage_bytes);
    auto* full = reinterpret_cast<uint64_t*>(&smem.full[ring.stage]);
    const int k = (share.first_block + block) * C::kTileK;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kProducts; ++i) {
      Storage::Left::load(p.b[i], full, smem.a[ring.stage], tile.col, k,
                          tile.batch * p.b_batched[i], 0, i, p.b_hint);
    }
    Storage::Right::load(p.a, full, smem.b[ring.stage], tile.row, k, tile.batch * p.a_batched, 0);
  }
}

template <class C, class Program>
CUTLASS_DEVICE void swapped_gemm(const SwappedParams& p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& smem = *reinterpret_cast<SwappedStorage<C>*>(shared_bytes);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool is_consumer = warp < C::kConsumers / 32;
  const Share<C> share(p);

  if (threadIdx.x == 0) smem.init_barriers();
  if (threadIdx.x == 32) cute::prefetch_tma_descriptor(&p.a);
  __syncthreads();
  if (threadIdx.x == C::kConsumers) prefetch_weights(p, share);
  wait_for_previous_kernel();
  if (p.early) let_next_kernel_start();

  RingPosition<C::kStages> ring{0, !is_consumer};  // phase 1 of a fresh barrier reads as complete
  // One tile for each cluster, unless some SMs are reserved for other work.
  for (unsigned item = share.first(); item < share.items; item += share.stride()) {
    const bool is_last = item + share.stride() >= share.items;
    const Tile tile = share.tile(item);
    const SwappedEpilogue<C, Program> epilogue(p, smem.sums(), tile, share.split);
    if (is_consumer) {
      epilogue.prefetch_sides();
      typename C::Accumulator acc = {};  // or it keeps its registers through the epilogue
      multiply<C>(smem, ring, share.blocks, warp / 4 * 64, acc, [] {});
      cutlass::arch::NamedBarrier::sync(C::kConsumers, 0);  // no warp reads the stages any more
      epilogue.share(acc, warp);
      if (!is_last) cutlass::arch::fence_view_async_shared();  // TMA writes there next
    } else {
      if (lane_id() == 0) load_tile(p, smem, share, tile, ring);
      __syncwarp();
      if (is_last) let_next_kernel_start();
    }

    if (share.split > 1) {
      cute::cluster_sync();
    } else {
      __syncthreads();
    }
    if (is_consumer) epilogue.store();
    __syncwarp();
    // A block's sums must stay until its peers have read them.
    if (!is_last) {
      cute::cluster_sync();
    } else if (share.split > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }
}

}  // namespace cutlass_tune
