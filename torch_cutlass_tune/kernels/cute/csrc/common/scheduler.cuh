// The order in which a persistent grid visits output tiles.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

struct Tile {
  int batch, row, col;  // of the first element
};

// Clusters take work items round-robin. Items advance along the raster dimension in bands that
// are `swizzle` clusters wide. Odd bands run backwards, so that a band starts on the operand
// tiles that the one before left in L2.
template <class C>
class Scheduler {
 public:
  CUTLASS_DEVICE explicit Scheduler(const Params& p) : p_(p) {
    along_ = p.raster_along_n ? columns() : rows();
    across_ = p.raster_along_n ? rows() : columns();
  }

  // One matrix's work items are a grid of these sizes, in which a tile has this place.
  CUTLASS_DEVICE unsigned rows() const { return (p_.m - 1) / kItemRows + 1; }
  CUTLASS_DEVICE unsigned columns() const { return (p_.n - 1) / kItemColumns + 1; }
  CUTLASS_DEVICE static unsigned row_of(const Tile& tile) { return tile.row / kItemRows; }
  CUTLASS_DEVICE static unsigned column_of(const Tile& tile) { return tile.col / kItemColumns; }

  CUTLASS_DEVICE static unsigned first() { return blockIdx.x / C::kClusterSize; }
  CUTLASS_DEVICE static unsigned stride() { return gridDim.x / C::kClusterSize; }
  CUTLASS_DEVICE static int rank() { return blockIdx.x % C::kClusterSize; }
  CUTLASS_DEVICE unsigned items() const { return along_ * across_ * p_.batch; }

  // This block's tile of an item. In a ragged cluster it may lie wholly outside the matrix: the
  // block still loads its share for its peer, and TMA clips its stores.
  CUTLASS_DEVICE Tile tile(unsigned item) const {
    const unsigned batch = item / (along_ * across_);
    item -= batch * along_ * across_;
    const unsigned band = item / (p_.swizzle * along_);
    item -= band * p_.swizzle * along_;
    const unsigned width = min(unsigned(p_.swizzle), across_ - band * p_.swizzle);
    const unsigned step = item / width;
    const int across = band * p_.swizzle + (item - step * width);
    const int along = band % 2 ? along_ - 1 - step : step;

    const int m = (p_.raster_along_n ? across : along) * C::kClusterM + rank() % C::kClusterM;
    const int n = (p_.raster_along_n ? along : across) * C::kClusterN + rank() % C::kClusterN;
    return {int(batch), m * C::kTileM, n * C::kOutN};
  }

 private:
  static constexpr int kItemRows = C::kTileM * C::kClusterM, kItemColumns = C::kOutN * C::kClusterN;

  const Params& p_;
  unsigned along_, across_;
};

}  // namespace cutlass_tune
