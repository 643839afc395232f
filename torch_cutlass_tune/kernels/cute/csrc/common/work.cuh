// What a scheduler hands to a block.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

struct Tile {
  int batch, row, col;  // of the first element
};

// A tile's product over some blocks of K, at least one.
struct Work {
  Tile tile;
  int first_k_block, k_blocks;
};

template <class C>
CUTLASS_DEVICE int k_blocks(const Params& p) {
  return (p.k - 1) / C::kTileK + 1;
}

}  // namespace cutlass_tune
