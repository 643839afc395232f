// The schedulers of grouped GEMMs. They read the groups' ends on the device.
#pragma once

#include "common/pipeline.cuh"
#include "persistent/tile_scheduler.cuh"

namespace cutlass_tune {

struct Span {
  int end, length;
};

// Whatever the ends are, it lies within `total`. The group after the last has what they leave over.
CUTLASS_DEVICE Span span_of(const Params& p, int group, int total) {
  const int* ends = static_cast<const int*>(p.routes);
  const int begin = group > 0 ? max(ends[group - 1], 0) : 0;
  const int end = group < p.experts ? max(min(ends[group], total), 0) : total;
  return {end, max(end - begin, 0)};
}

// Groups of rows. Each has whole tiles of its own, in the order of `TileScheduler`.
// The rows that are left over get a product of zero, since an epilogue may mask them.
template <class C>
class RowGroupScheduler {
  using G = Grid<C>;

 public:
  using Cursor = unsigned;
  static constexpr bool kSplitsK = false;

  CUTLASS_DEVICE explicit RowGroupScheduler(const Params& p) : p_(p) {}

  // Called by one warp, before any other function is.
  CUTLASS_DEVICE static void prepare(const Params& p) {
    const int each = p.experts / 32 + 1, first = lane_id() * each;
    const int end = min(first + each, p.experts + 1);
    unsigned own = 0;
    for (int group = first; group < end; ++group) {
      own += (unsigned(span_of(p, group, p.m).length) + G::kItemRows - 1) / G::kItemRows;
      before(group + 1) = own;
    }
    unsigned sum = own;
    CUTLASS_PRAGMA_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned other = __shfl_up_sync(~0u, sum, distance);
      if (lane_id() >= distance) sum += other;
    }
    for (int group = first; group < end; ++group) before(group + 1) += sum - own;
    if (lane_id() == 0) before(0) = 0;
  }

  CUTLASS_DEVICE Cursor first() const { return G::cluster(); }
  CUTLASS_DEVICE Cursor next(Cursor item) const { return item + G::clusters(); }
  CUTLASS_DEVICE bool has(Cursor item) const { return item < first_item(p_.experts + 1); }
  CUTLASS_DEVICE int blocks(Cursor item) const {
    return item < first_item(p_.experts) ? k_blocks<C>(p_) : 0;
  }

  CUTLASS_DEVICE Work work(Cursor item) const {
    int group = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 1 << (31 - __clz(p_.experts)); step > 0; step >>= 1) {
      const int further = min(group + step, p_.experts);
      if (first_item(further) <= item) group = further;
    }
    const Span span = span_of(p_, group, p_.m);
    const unsigned rows = before(group + 1) - before(group), columns = G::columns(p_);
    const bool by_rows = p_.raster_along_n;
    Tile tile = banded<C>(p_, 0, item - first_item(group), by_rows ? columns : rows,
                          by_rows ? rows : columns);
    tile.batch = span.end;
    tile.row += p_.m - span.length;
    tile.expert = min(group, p_.experts - 1);
    return {tile, 0, group < p_.experts ? k_blocks<C>(p_) : 0};
  }

 private:
  // How many rows of items the groups before it have.
  CUTLASS_DEVICE static unsigned& before(int group) {
    return shared<SharedStorage<C>>().rows_before[group];
  }
  CUTLASS_DEVICE unsigned first_item(int group) const { return before(group) * G::columns(p_); }

  const Params& p_;
};

// Groups of K, each of which gives one matrix of a batch.
template <class C>
class DepthGroupScheduler : public TileScheduler<C> {
  using Tiles = TileScheduler<C>;

 public:
  CUTLASS_DEVICE explicit DepthGroupScheduler(const Params& p) : Tiles(p), p_(p) {}

  CUTLASS_DEVICE static void prepare(const Params&) {}
  CUTLASS_DEVICE int blocks(unsigned item) const {
    return Tiles::has(item) ? work(item).k_blocks : 0;
  }

  CUTLASS_DEVICE Work work(unsigned item) const {
    const Tile tile = Tiles::work(item).tile;
    const Span span = span_of(p_, tile.batch, p_.k);
    const int blocks = (unsigned(span.length) + C::kTileK - 1) / C::kTileK;
    return {tile, 0, blocks, span.length - blocks * C::kTileK, span.end - span.length};
  }

 private:
  const Params& p_;
};

}  // namespace cutlass_tune
