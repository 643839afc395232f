// What a scheduler hands to a block.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// Under Routing::Rows, `batch` is the end of the group's rows, and `row` counts so that this end is
// at M. The maps of the stores add the two, so TMA clips a tile at the end of its group.
struct Tile {
  int batch, row, col;  // of the first element
  int expert;
};

// A tile's product over some blocks of K. Only an expert's can have none.
struct Work {
  Tile tile;
  int first_k_block, k_blocks;
  // Under Routing::Depth, the blocks end with the group, which begins at `group_k`. So they start
  // at a `first_k` of 0 or less, and TMA gives zeros before the group.
  int first_k, group_k;
};

// The coordinates at which TMA loads a tile's rows. Below a group, it finds those of the next.
template <class C>
CUTLASS_DEVICE Tile for_loads(const Params& p, const Tile& tile) {
  return C::kRouting == Routing::Rows ? Tile{0, tile.batch - p.m + tile.row, tile.col} : tile;
}

// A row's place among those of all batches or groups. One below the matrix is taken as the last.
template <class C>
CUTLASS_DEVICE uint32_t row_number(const Params& p, int batch, int row) {
  const uint32_t first = C::kRouting == Routing::Rows ? batch - p.m : uint32_t(batch) * p.m;
  return first + min(row, p.m - 1);
}

template <class C>
CUTLASS_DEVICE int k_blocks(const typename C::Arguments& p) {
  const int own = (p.k - 1) / C::kTileK + 1;
  if constexpr (C::kTerms > 0) return own + p.term_ends[C::kTerms - 1] / C::kTileK;
  return own;
}

// Among a joined launch's problems, the place of the one that this cluster works on.
template <class Part, int Parts>
CUTLASS_DEVICE int own_part(const Part (&parts)[Parts]) {
  int place = 0;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 1; i < Parts; ++i) place += cute::cluster_id_in_grid().x >= parts[i].first_cluster;
  return place;
}

// This cluster's place among those of its problem, given its place in the grid.
template <class C>
CUTLASS_DEVICE unsigned own_cluster(const typename C::Arguments& p, unsigned in_grid) {
  if constexpr (C::kJoined) return in_grid - p.first_cluster;
  return in_grid;
}

// How many those are, given how many the grid has.
template <class C>
CUTLASS_DEVICE unsigned own_clusters(const typename C::Arguments& p, unsigned in_grid) {
  if constexpr (C::kJoined) return p.clusters;
  return in_grid;
}

}  // namespace cutlass_tune
