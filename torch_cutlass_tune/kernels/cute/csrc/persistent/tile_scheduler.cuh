// The scheduler that hands out whole tiles.
#pragma once

#include "persistent/grid.cuh"

namespace cutlass_tune {

// A matrix's items advance along the raster dimension in bands that are `swizzle` clusters wide.
// Odd bands run backwards, so that a band starts on the operand tiles that the one before left in
// L2.
template <class C>
CUTLASS_DEVICE Tile banded(const Params& p, int batch, unsigned item, unsigned length,
                           unsigned breadth) {
  const unsigned band = item / (p.swizzle * length);
  item -= band * p.swizzle * length;
  const unsigned width = min(unsigned(p.swizzle), breadth - band * p.swizzle);
  const unsigned step = item / width;
  const int across = band * p.swizzle + (item - step * width);
  const int along = band % 2 ? length - 1 - step : step;
  const bool by_rows = p.raster_along_n;
  return Grid<C>::tile(batch, by_rows ? across : along, by_rows ? along : across);
}

// Clusters take items round-robin.
template <class C>
class TileScheduler {
  using G = Grid<C>;

 public:
  using Cursor = unsigned;
  static constexpr bool kSplitsK = false;

  CUTLASS_DEVICE explicit TileScheduler(const Params& p) : p_(p) {
    along_ = p.raster_along_n ? G::columns(p) : G::rows(p);
    across_ = p.raster_along_n ? G::rows(p) : G::columns(p);
  }

  CUTLASS_DEVICE Cursor first() const { return own_cluster<C>(p_, G::cluster()); }
  CUTLASS_DEVICE Cursor next(Cursor item) const {
    return item + own_clusters<C>(p_, G::clusters());
  }
  CUTLASS_DEVICE bool has(Cursor item) const { return item < along_ * across_ * p_.batch; }
  CUTLASS_DEVICE int blocks(Cursor) const { return k_blocks<C>(p_); }

  CUTLASS_DEVICE Work work(Cursor item) const {
    const unsigned batch = item / (along_ * across_);
    return {banded<C>(p_, batch, item - batch * along_ * across_, along_, across_), 0,
            blocks(item)};
  }

  CUTLASS_DEVICE Sharer sharer_of_a(const Tile& tile) const {
    return {unsigned(tile.col / G::kItemColumns), G::columns(p_)};
  }

 private:
  const Params& p_;
  unsigned along_, across_;
};

}  // namespace cutlass_tune
