// The bias of addmm and baddbmm, read in the layout of the accumulator.
//
// A reader is made before a tile's main loop. `pair(row, group)` gives this lane's two packed
// elements at `row` rows below its first, in the tile's `group`-th run of 8 columns.
//
// All loads are ordinary ones: a non-coherent load may be moved above the dependent-launch wait.
#pragma once

#include "common/work.cuh"

namespace cutlass_tune {

template <class C>
struct NoBias {
  CUTLASS_DEVICE NoBias(const Params&, const Tile&) {}
  CUTLASS_DEVICE uint32_t pair(int, int) const { return 0; }
};

// One contiguous row for all rows, as in a linear layer. The warp holds it in at most four
// registers a lane, whose loads complete behind the main loop, and hands it out by shuffle.
template <class C>
class RowBias {
 public:
  CUTLASS_DEVICE RowBias(const Params& p, const Tile& origin) {
    const auto* row = static_cast<const uint16_t*>(p.bias) + origin.batch * p.bias_batch_stride;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      const int col = origin.col + 64 * i + 2 * lane_id();
      held_[i] = col < p.n ? *reinterpret_cast<const uint32_t*>(row + col) : 0;
    }
  }

  CUTLASS_DEVICE uint32_t pair(int, int group) const {
    return __shfl_sync(~0u, held_[group / 8], group % 8 * 4 + lane_id() % 4);
  }

 private:
  static constexpr int kRegisters = (C::kTileN + 63) / 64;
  uint32_t held_[kRegisters];
};

// Any other bias. With `Paired`, two neighbouring columns are one aligned 32-bit load.
template <class C, bool Paired>
class MatrixBias {
 public:
  CUTLASS_DEVICE MatrixBias(const Params& p, const Tile& origin)
      : p_(p),
        batch_(origin.batch),
        row_(origin.row + lane_id() / 4),
        col_(origin.col + lane_id() % 4 * 2) {}

  CUTLASS_DEVICE uint32_t pair(int row, int group) const {
    row += row_;
    const int col = col_ + 8 * group;
    const auto* line = static_cast<const uint16_t*>(p_.bias) + batch_ * p_.bias_batch_stride +
                       row * p_.bias_row_stride;
    if (row >= p_.m || col >= p_.n) return 0;  // N is even, so a pair is in or out as a whole
    if constexpr (Paired) {
      return *reinterpret_cast<const uint32_t*>(line + col);
    } else {
      const uint16_t* first = line + col * p_.bias_col_stride;
      return first[0] | uint32_t(first[p_.bias_col_stride]) << 16;
    }
  }

 private:
  const Params& p_;
  int batch_, row_, col_;
};

template <class C>
using BiasReader =
    cute::conditional_t<C::kBias == BiasKind::None, NoBias<C>,
                        cute::conditional_t<C::kBias == BiasKind::Row, RowBias<C>,
                                            MatrixBias<C, C::kBias == BiasKind::Matrix>>>;

}  // namespace cutlass_tune
