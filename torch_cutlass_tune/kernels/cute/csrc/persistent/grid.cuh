// The clusters of a persistent grid, and the output as items: the tiles of one cluster each.
#pragma once

#include "common/work.cuh"

namespace cutlass_tune {

// One of the clusters that need the same tile of an operand at the same time.
struct Sharer {
  unsigned rank, count;
};

template <class C>
struct Grid {
  static constexpr int kItemRows = C::kTileM * C::kClusterM, kItemColumns = C::kOutN * C::kClusterN;

  CUTLASS_DEVICE static unsigned cluster() { return blockIdx.x / C::kClusterSize; }
  CUTLASS_DEVICE static unsigned clusters() { return gridDim.x / C::kClusterSize; }
  CUTLASS_DEVICE static int rank() { return blockIdx.x % C::kClusterSize; }

  // Of items, in one matrix.
  CUTLASS_DEVICE static unsigned rows(const Params& p) { return (p.m - 1) / kItemRows + 1; }
  CUTLASS_DEVICE static unsigned columns(const Params& p) { return (p.n - 1) / kItemColumns + 1; }

  // This block's tile of an item. In a ragged cluster it may lie wholly outside the matrix: the
  // block still loads its share for its peer, and TMA clips its stores.
  CUTLASS_DEVICE static Tile tile(int batch, int row, int column) {
    return {batch, (row * C::kClusterM + rank() % C::kClusterM) * C::kTileM,
            (column * C::kClusterN + rank() % C::kClusterN) * C::kOutN};
  }
};

}  // namespace cutlass_tune
