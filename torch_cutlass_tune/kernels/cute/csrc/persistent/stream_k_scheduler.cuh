// The scheduler that divides work evenly, by cutting some tiles along K.
#pragma once

#include "persistent/grid.cuh"
#include "persistent/partial_sums.cuh"

namespace cutlass_tune {

// The K blocks of all columns of items, one column after the other, are cut into `split` equal
// shares. A strip is one share of one row of items, and clusters take strips round-robin.
//
// Every row is cut at the same places, so equal rows give equal bits, on any number of SMs.
//
// A strip takes the tiles that it begins first, and the one that it continues last. So most strips
// are at one of two places of K at any time, and share the tiles of A there through L2.
template <class C>
class StreamKScheduler {
  using G = Grid<C>;

 public:
  struct Cursor {
    unsigned strip, block;  // `block` counts through all columns
  };
  static constexpr bool kSplitsK = true;

  CUTLASS_DEVICE explicit StreamKScheduler(const Params& p)
      : p_(p),
        rows_(G::rows(p) * p.batch),
        depth_(k_blocks<C>(p)),
        blocks_(G::columns(p) * depth_) {}

  CUTLASS_DEVICE Cursor first() const { return start_of(G::cluster()); }
  CUTLASS_DEVICE bool has(Cursor at) const { return at.strip < rows_ * p_.split; }

  CUTLASS_DEVICE Cursor next(Cursor at) const {
    if (at.block % depth_ == 0) {
      const unsigned begin = first_block(at.strip / rows_);
      if (at.block + depth_ < end_of(at)) return {at.strip, at.block + depth_};
      if (begin % depth_) return {at.strip, begin};
    }
    return start_of(at.strip + G::clusters());
  }

  CUTLASS_DEVICE Work work(Cursor at) const {
    const unsigned row = at.strip % rows_, batch = row / G::rows(p_);
    const unsigned column = at.block / depth_, first = at.block - column * depth_;
    return {G::tile(batch, row - batch * G::rows(p_), column), int(first),
            int(min(depth_ - first, end_of(at) - at.block))};
  }

  CUTLASS_DEVICE Sharer sharer_of_a(const Tile&) const { return {0, 1}; }

  // Whether this warp is to finish its rows of the tile. If so, `acc` then holds their whole sums.
  CUTLASS_DEVICE bool complete(Cursor at, int warp, typename C::Accumulator& acc) const {
    const unsigned top = at.block - at.block % depth_;
    const unsigned opener = share_of(top), parts = share_of(top + depth_ - 1) - opener + 1;
    if (parts == 1) return true;

    // A share has two slots: for the tile that it continues, and for the one that it leaves open.
    const unsigned share = at.strip / rows_, warps = rows_ * C::kClusterSize * kConsumerWarps;
    const unsigned own = ((at.strip % rows_) * C::kClusterSize + G::rank()) * kConsumerWarps + warp;
    auto slot = [&](unsigned part) { return (2 * (opener + part) + (part == 0)) * warps + own; };

    // The parts that end their strips take turns, warp by warp, to wait for the others.
    const unsigned part = share - opener, early = first_block(opener) % depth_ != 0;
    const int polls = part != early + warp % (parts - early) ? 0 : has(next(at)) ? 1 : kPolls;
    return PartialSums<C>(p_, opener * warps + own, parts).add_up(part, polls, slot, acc);
  }

 private:
  static constexpr int kPolls = 16;  // of about half a microsecond each

  CUTLASS_DEVICE unsigned first_block(unsigned share) const { return share * blocks_ / p_.split; }
  CUTLASS_DEVICE unsigned share_of(unsigned block) const {
    return ((block + 1) * p_.split - 1) / blocks_;
  }
  CUTLASS_DEVICE unsigned end_of(Cursor at) const { return first_block(at.strip / rows_ + 1); }
  CUTLASS_DEVICE Cursor start_of(unsigned strip) const {
    const unsigned begin = first_block(strip / rows_), top = (begin + depth_ - 1) / depth_ * depth_;
    return {strip, top < end_of({strip}) ? top : begin};
  }

  const Params& p_;
  unsigned rows_, depth_, blocks_;
};

}  // namespace cutlass_tune
