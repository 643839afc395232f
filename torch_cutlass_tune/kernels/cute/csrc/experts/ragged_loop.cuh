// A main loop for the tiles of experts, many of which are partly or wholly empty.
#pragma once

#include "common/main_loop.cuh"

namespace cutlass_tune {

// Runs `Loop` without a last slab that has no rows. With no rows or no K, the product is zero.
template <class C, class Loop>
struct RaggedLoop {
  static constexpr int kRegisters = Loop::kRegisters;

  template <class Storage, class Callback>
  CUTLASS_DEVICE static void multiply(const Params& p, Work work, Storage& smem,
                                      RingPosition<C::kStages>& ring, int first_row,
                                      typename C::Accumulator& acc, Callback issued) {
    // The shuffles let the compiler keep these, and so the ring, in uniform registers.
    work.k_blocks = __shfl_sync(~0u, work.k_blocks, 0);
    const int rows = __shfl_sync(~0u, work.k_blocks ? p.m - work.tile.row - first_row : 0, 0);
    clear(acc);  // in the branches, this would make the assembler serialise the MMAs
    fence(acc);
    if (rows > (C::kSlabs - 1) * 64) {
      Loop::multiply(p, work, smem, ring, first_row, acc, issued);
    } else if (rows <= 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
        smem.full[ring.stage].wait(ring.phase);
        smem.release(ring.stage);
      }
      issued();
    } else if constexpr (C::kSlabs > 1) {
      using Fewer = typename C::Sum[C::kSlabs - 1][C::kSlabRegisters];
      Loop::multiply(p, work, smem, ring, first_row, reinterpret_cast<Fewer&>(acc), issued);
    }
  }
};

}  // namespace cutlass_tune
