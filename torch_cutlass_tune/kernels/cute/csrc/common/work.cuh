// What a scheduler hands to a block.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// Under Routing::Rows, `batch` is the end of the group's rows, and `row` counts so that this end is
// at M. The tensor maps add the two, so TMA clips a tile at the end of its group.
struct Tile {
  int batch, row, col;  // of the first element
  int expert;
};

// A tile's product over some blocks of K. Only an expert's can have none.
struct Work {
  Tile tile;
  int first_k_block, k_blocks;
  int first_k, end_k;  // under Routing::Depth: as a tile's `row` and `batch`, along K
};

// A row's place among those of all batches or groups. One below the matrix is taken as the last.
template <class C>
CUTLASS_DEVICE uint32_t row_number(const Params& p, int batch, int row) {
  const uint32_t first = C::kRouting == Routing::Rows ? batch - p.m : uint32_t(batch) * p.m;
  return first + min(row, p.m - 1);
}

template <class C>
CUTLASS_DEVICE int k_blocks(const Params& p) {
  return (p.k - 1) / C::kTileK + 1;
}

}  // namespace cutlass_tune
