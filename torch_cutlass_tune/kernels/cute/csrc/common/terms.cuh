// Further products that are added to a GEMM's own. Their K comes before the GEMM's, each rounded up
// to whole blocks, which TMA fills with zeros. `term_ends` says where each ends.
#pragma once

#include "common/main_loop.cuh"

namespace cutlass_tune {

template <class C>
CUTLASS_DEVICE void prefetch_term_maps(const typename C::Arguments& p) {
  if constexpr (C::kTerms > 0) {
    CUTLASS_PRAGMA_UNROLL
    for (int term = 0; term < C::kTerms; ++term) {
      cute::prefetch_tma_descriptor(&p.term_a[term]);
      cute::prefetch_tma_descriptor(&p.term_b[term]);
    }
  }
}

// Loads the block at `k` if it is a term's, and says so. Otherwise `k` becomes the GEMM's own.
template <class C, class OfA, class OfB>
CUTLASS_DEVICE bool load_term(const typename C::Arguments& p, uint64_t* barrier, char* a, char* b,
                              const Tile& tile, int& k, int rank) {
  if constexpr (C::kTerms > 0) {
    int term = 0, start = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kTerms; ++i) {
      if (k >= p.term_ends[i]) term = i + 1, start = p.term_ends[i];
    }
    k -= start;
    if (term < C::kTerms) {
      OfA::load(p.term_a[term], barrier, a, tile.row, k, 0, rank);
      CUTLASS_PRAGMA_UNROLL
      for (int product = 0; product < C::kProducts; ++product) {
        // A gated pair's other product gets zeros, from a batch that the map does not have.
        const int batch = C::kProducts > 1 && product != p.term_products[term];
        OfB::load(p.term_b[term], barrier, b, tile.col, k, batch, rank, product);
      }
      return true;
    }
  }
  return false;
}

// A main loop that multiplies the sum of the first `scaled_blocks` by `term_scale`.
template <class C>
struct ScalingLoop {
  static constexpr int kRegisters = PipelinedLoop<C>::kRegisters;

  template <class Storage, class Callback>
  CUTLASS_DEVICE static void multiply(const typename C::Arguments& p, Work work, Storage& smem,
                                      RingPosition<C::kStages>& ring, int first_row,
                                      typename C::Accumulator& acc, Callback issued) {
    const int all = work.k_blocks, scaled = min(max(p.scaled_blocks - work.first_k_block, 0), all);
    clear(acc);
    fence(acc);
    work.k_blocks = scaled;
    if (scaled > 0) PipelinedLoop<C, true>::multiply(p, work, smem, ring, first_row, acc, [] {});
    CUTLASS_PRAGMA_UNROLL
    for (auto& slab : acc) {
      CUTLASS_PRAGMA_UNROLL
      for (float& value : slab) value *= p.term_scale;
    }
    fence(acc);
    work.k_blocks = all - scaled;
    if (scaled < all) {
      PipelinedLoop<C, true>::multiply(p, work, smem, ring, first_row, acc, issued);
    } else {
      issued();
    }
  }
};

}  // namespace cutlass_tune
