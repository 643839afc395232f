// The scheduler that hands out whole tiles.
#pragma once

#include "persistent/grid.cuh"

namespace cutlass_tune {

// Clusters take items round-robin. Items advance along the raster dimension in bands that are
// `swizzle` clusters wide. Odd bands run backwards, so that a band starts on the operand tiles that
// the one before left in L2.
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

  CUTLASS_DEVICE Cursor first() const { return G::cluster(); }
  CUTLASS_DEVICE Cursor next(Cursor item) const { return item + G::clusters(); }
  CUTLASS_DEVICE bool has(Cursor item) const { return item < along_ * across_ * p_.batch; }

  CUTLASS_DEVICE Work work(Cursor item) const {
    const unsigned batch = item / (along_ * across_);
    item -= batch * along_ * across_;
    const unsigned band = item / (p_.swizzle * along_);
    item -= band * p_.swizzle * along_;
    const unsigned width = min(unsigned(p_.swizzle), across_ - band * p_.swizzle);
    const unsigned step = item / width;
    const int across = band * p_.swizzle + (item - step * width);
    const int along = band % 2 ? along_ - 1 - step : step;
    const bool by_rows = p_.raster_along_n;
    return {G::tile(batch, by_rows ? across : along, by_rows ? along : across), 0, k_blocks<C>(p_)};
  }

  CUTLASS_DEVICE Sharer sharer_of_a(const Tile& tile) const {
    return {unsigned(tile.col / G::kItemColumns), G::columns(p_)};
  }

 private:
  const Params& p_;
  unsigned along_, across_;
};

}  // namespace cutlass_tune
