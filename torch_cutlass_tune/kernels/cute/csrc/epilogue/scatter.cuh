// Stores each row of the result at a place of its own, which Hopper's TMA cannot do.
#pragma once

#include "common/work.cuh"
#include "epilogue/staging.cuh"

namespace cutlass_tune {

// The places of a warp's rows. Each of 16 lanes holds one for each slab.
template <class C>
class Scatter {
 public:
  CUTLASS_DEVICE void begin(const typename C::Arguments& p, const Tile& origin) {
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      const int row = origin.row + slab * 64 + lane_id() % 16;
      const auto* places = static_cast<const int64_t*>(p.scatter);
      places_[slab] = row < p.m ? places[row_number<C>(p, origin.batch, row)] : -1;
    }
  }

  // Called by the whole warp, for the piece in `slot` whose first column is `col`.
  template <class Element>
  CUTLASS_DEVICE void send(const typename C::Arguments& p, int slab, int col,
                           const char* slot) const {
    using Piece = Staged<Element, C::kPieceCols>;
    static_assert(Piece::kBytes % 512 == 0);
    col += lane_id() * 16 % Piece::kLineBytes / sizeof(Element);
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < Piece::kBytes; first += 512) {
      const int byte = first + lane_id() * 16;
      const unsigned row = __shfl_sync(~0u, places_[slab], byte / Piece::kLineBytes);
      const uint4 chunk = Piece::chunk(slot, byte);
      Element* to = static_cast<Element*>(p.scattered) + uint64_t(row) * unsigned(p.n) + col;
      if (row < p.m && col < p.n) *reinterpret_cast<uint4*>(to) = chunk;
    }
  }

 private:
  int places_[C::kSlabs];
};

}  // namespace cutlass_tune
