// A second kernel, which merges the totals that each tile has left for its rows.
//
// Were that left to a row's last tile, the block that is behind would get all of the merging, and
// so stay behind. That costs a vocabulary's GEMM 30%.
#pragma once

#include "common/pipeline.cuh"
#include "epilogue/totals.cuh"

namespace cutlass_tune {

// A warp takes one row.
template <class C, class Program>
CUTLASS_DEVICE void finish_rows(const typename C::Arguments& p) {
  using Statistics = typename Program::Statistics;
  constexpr int kInFlight = 8;
  const size_t row = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const int tiles = (p.n - 1) / C::kOutN + 1;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= size_t(p.batch) * p.m) return;

  Statistics all;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int first = lane_id(); first < tiles; first += 32 * kInFlight) {
    Statistics parts[kInFlight];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < Statistics::kWords; ++j) {
        const int tile = first + 32 * i;
        if (tile < tiles) parts[i].words[j] = *word_of<float, Statistics>(p, tile, j, row);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (const Statistics& part : parts) all.merge(part);
  }
  all.template gather<32>();
  if (lane_id() == 0) Program::conclude(p, row, all.words);
}

}  // namespace cutlass_tune
