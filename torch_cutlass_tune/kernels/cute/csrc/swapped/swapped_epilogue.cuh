// Adds up a cluster's partial sums, runs a generated program on them, and stores the results.
//
// A thread keeps to a quad of four neighbouring columns, and the rows are dealt out to the blocks
// of the cluster. Sums are added in the order of the blocks, whichever block adds them, so results
// repeat and equal rows come out equal.
//
// All loads are ordinary ones: a non-coherent load may be moved above the dependent-launch wait.
#pragma once

#include "epilogue/functions.cuh"
#include "common/work.cuh"
#include "swapped/row_statistics.cuh"
#include "swapped/swapped_config.cuh"

namespace cutlass_tune {

template <class... Each>
struct Types {
  static constexpr int kCount = sizeof...(Each);

  // Calls `visit` with a value of each type, and its place.
  template <class Visit>
  CUTLASS_DEVICE static void each(Visit visit) {
    [[maybe_unused]] int place = 0;
    (visit(Each{}, place++), ...);
  }
};

// A side input that is one row for all rows, one value for each row, anything, or a table.
enum class Spread { Row, Column, Any, Lookup };

template <class Element_, Spread Spread_, int Width>
struct Side {
  using Element = Element_;
  static constexpr Spread kSpread = Spread_;
  static constexpr int kWidth = Width;  // as `column_of` takes it
};

// `Program` is as in fused.cuh, but its `Inputs` (each a Side) and `Outputs` are Types.
template <class C, class Program>
class SwappedEpilogue {
  using Sum = typename C::Sum;
  using Inputs = typename Program::Inputs;
  using Outputs = typename Program::Outputs;
  using Statistics = typename Program::Statistics;
  using Products = Sum[4][2];
  using Sides = float[4][2 * Inputs::kCount + 2];
  static constexpr int kPitch = SwappedStorage<C>::kPitch, kAcross = C::kOutN / 4;
  static constexpr int kRows = C::kConsumers / kAcross;  // that a block takes at a time
  // How many rows a thread has in flight. A small tile has no more to give it.
  static constexpr int kBatch = C::kTileM <= 16 || Inputs::kCount > 3 ? 1 : C::kTileM <= 32 ? 2 : 4;

 public:
  CUTLASS_DEVICE SwappedEpilogue(const Params& p, Sum* sums, const Tile& tile)
      : p_(p),
        sums_(sums),
        tile_(tile),
        col_(tile.col + threadIdx.x % kAcross * 4),
        rows_(col_ < p.n ? min(C::kTileM, p.m - tile.row) : 0),  // N is a multiple of 4
        statistics_(p, tile, first_of_warp() < C::kTileM ? tile.row + first_of_warp() : p.m) {}

  // Before the main loop, so that the end of the kernel does not wait for device memory.
  CUTLASS_DEVICE void prefetch_sides() const {
    Inputs::each([&](auto side, int place) {
      const int end = side.kSpread == Spread::Row ? min(first() + 1, rows_) : rows_;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int row = first(); row < end; row += step()) {
        asm volatile("prefetch.L2 [%0];" ::"l"(address(side, place, row)));
      }
    });
    if constexpr (Statistics::kCount > 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int row = first(); row < rows_; row += step()) statistics_.prefetch(tile_.row + row);
    }
  }

  // An accumulator's rows are the output's columns.
  CUTLASS_DEVICE void share(const typename C::Accumulator& acc, int warp) const {
    Sum* corner = sums_ + lane_id() % 4 * 2 * kPitch;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kSlabRegisters; ++i) {
      const int col = warp * 16 + SwappedStorage<C>::Left::column(i / 2 % 2);
      corner[(i / 4 * 8 + i % 2) * kPitch + (C::kAlternates ? col % 2 * C::kOutN + col / 2 : col)] =
          acc[0][i];
    }
  }

  // Once every block of the cluster has shared its sums.
  CUTLASS_DEVICE void store() const {
    if (first() >= rows_) return;
    Sides sides[kBatch];
    CUTLASS_PRAGMA_UNROLL
    for (Sides& own : sides) read_sides<true>(0, own);

    CUTLASS_PRAGMA_NO_UNROLL
    for (int start = first(); start < rows_; start += kBatch * step()) {
      int rows[kBatch];  // one beyond the end repeats the first, and is not stored
      Products products[kBatch];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = start + i * step() < rows_ ? start + i * step() : start;
        read_sides<false>(rows[i], sides[i]);
        read_first_sums(rows[i], products[i], start + i * step() < rows_);
      }
#pragma unroll kBatch == 1 ? 4 : 1
      for (unsigned peer = 1; peer < split(); ++peer) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          add_sums_of(peer, rows[i], products[i], start + i * step() < rows_);
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        finish(rows[i], products[i], sides[i], start + i * step() < rows_);
      }
    }
  }

  // By whole warps, after `store`.
  CUTLASS_DEVICE void conclude_rows() const {
    if constexpr (Statistics::kCount > 0) {
      const int end = min(tile_.row + C::kTileM, p_.m);
      statistics_.template finish<kBatch>(tile_.row + first(), step(), end);
    }
  }

 private:
  CUTLASS_DEVICE static int first() { return rank() * kRows + threadIdx.x / kAcross; }
  CUTLASS_DEVICE static int first_of_warp() { return first() - lane_id() / kAcross; }
  CUTLASS_DEVICE static int step() { return split() * kRows; }

  template <class Input>
  CUTLASS_DEVICE const typename Input::Element* address(Input, int place, int row) const {
    using Element = typename Input::Element;
    const SideParams& side = p_.sides[place];
    const uint32_t number = row_number<C>(p_, tile_.batch, tile_.row + row);
    const Element* line = static_cast<const Element*>(side.data);
    if constexpr (Input::kSpread == Spread::Row) {
      line += tile_.batch * side.outer_stride;
    } else if constexpr (Input::kSpread == Spread::Lookup) {
      line += looked_up<C>(p_, number) * side.row_stride;
    } else {
      line = line_of<Element>(side, number);
    }
    if constexpr (Input::kSpread == Spread::Column) return line;
    return line + column_of<Input::kWidth>(col_) * side.col_stride;
  }

  // Those that are the same in all rows, or the others.
  template <bool Shared>
  CUTLASS_DEVICE void read_sides(int row, Sides& sides) const {
    Inputs::each([&](auto side, int place) {
      if ((side.kSpread == Spread::Row) != Shared) return;
      const auto* at = address(side, place, row);
      const int64_t stride = side.kSpread == Spread::Column ? 0 : p_.sides[place].col_stride;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) sides[j][place] = float(at[j * stride]);
    });
  }

  CUTLASS_DEVICE const Sum* sums_at(int row, int product) const {
    return sums_ + threadIdx.x % kAcross * 4 + row * kPitch + product * C::kOutN;
  }

  struct alignas(16) Quad {
    Sum at[4];
  };

  // A load that no store waits for could still be on its way when the peer exits.
  CUTLASS_DEVICE Quad sums_of(unsigned peer, int row, int product, bool is_stored) const {
    uint32_t bits[4] = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
        "@p ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
        : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(sums_at(row, product)), peer)),
          "r"(int(is_stored))
        : "memory");
    Quad quad;
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 4; ++j) quad.at[j] = reinterpret_cast<const Sum&>(bits[j]);
    return quad;
  }

  CUTLASS_DEVICE void read_first_sums(int row, Products& products, bool is_stored) const {
    CUTLASS_PRAGMA_UNROLL
    for (int product = 0; product < C::kProducts; ++product) {
      const Quad quad = rank() == 0 ? *reinterpret_cast<const Quad*>(sums_at(row, product))
                                    : sums_of(0, row, product, is_stored);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) products[j][product] = quad.at[j];
    }
  }

  CUTLASS_DEVICE void add_sums_of(unsigned peer, int row, Products& products,
                                  bool is_stored) const {
    CUTLASS_PRAGMA_UNROLL
    for (int product = 0; product < C::kProducts; ++product) {
      const Quad quad = sums_of(peer, row, product, is_stored);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) products[j][product] += quad.at[j];
    }
  }

  // The threads of a head are neighbours in one warp, and take the same rows.
  CUTLASS_DEVICE void read_across_head(Products& products, Sides& sides) const {
    constexpr int kLanes = C::kHead / 4, kSides = Inputs::kCount;
    const unsigned mask = ~0u >> (32 - kLanes) << (lane_id() & -kLanes);
    float sum = 0;
    if constexpr (C::kSumsHeads) {
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) {
        float summand;
        Program::summand(products[j], sides[j], &summand);
        sum += summand;
      }
      CUTLASS_PRAGMA_UNROLL
      for (int apart = 1; apart < kLanes; apart *= 2) sum += __shfl_xor_sync(mask, sum, apart);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 4; ++j) {
      if constexpr (C::kReadsPartners) {
        products[j][1] = __shfl_xor_sync(mask, products[j][0], kLanes / 2);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kSides; ++i) {
          sides[j][kSides + i] = __shfl_xor_sync(mask, sides[j][i], kLanes / 2);
        }
      }
      sides[j][2 * kSides] = sum;
      sides[j][2 * kSides + 1] = (lane_id() & kLanes / 2) != 0;
    }
  }

  // Only the store is conditional, so that the rows of a batch overlap.
  CUTLASS_DEVICE void finish(int row, Products& products, Sides& sides, bool is_stored) const {
    if constexpr (C::kHead > 0) read_across_head(products, sides);
    float r[4][Outputs::kCount + Statistics::kCount];
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 4; ++j) Program::apply(p_, products[j], sides[j], r[j]);
    if constexpr (Statistics::kCount > 0) {
      Statistics own;
      own.template add<4>(4, [&](int j, int i) { return r[j][Outputs::kCount + i]; });
      statistics_.leave(own, tile_.row + row, is_stored, min(kAcross, (p_.n - tile_.col) / 4));
    }
    Outputs::each([&](auto element, int i) {
      using Element = decltype(element);
      const uint32_t line = uint32_t(tile_.batch) * p_.m + tile_.row + row;
      Element* start =
          static_cast<Element*>(p_.stores[i].data) + uint64_t(line) * uint32_t(p_.stores[i].pitch);
      const float4 values = {r[0][i], r[1][i], r[2][i], r[3][i]};
      int col = col_;
      if constexpr (C::kHead > 0) {
        if (i == Outputs::kCount - 1) {
          col = first_copy<C>(p_, col);
          for (int copy = 1; copy < p_.copies; ++copy, col += C::kHead) {
            write(start + col, values, is_stored);
          }
        }
      }
      write(start + col, values, is_stored);
    });
  }

  template <class Element>
  CUTLASS_DEVICE static void write(Element* at, float4 values, bool is_stored) {
    if constexpr (sizeof(Element) == 4) {
      if (is_stored) *reinterpret_cast<float4*>(at) = values;
    } else {
      const uint2 quad = {Packed<Element>::from({values.x, values.y}),
                          Packed<Element>::from({values.z, values.w})};
      if constexpr (sizeof(Element) == 1) {
        if (is_stored) *reinterpret_cast<uint32_t*>(at) = quad.x | quad.y << 16;
      } else {
        if (is_stored) *reinterpret_cast<uint2*>(at) = quad;
      }
    }
  }

  const typename C::Arguments& p_;
  Sum* sums_;
  Tile tile_;
  int col_, rows_;
  cute::conditional_t<(Statistics::kCount > 0), RowStatistics<C, Program, kAcross>, NoRowStatistics>
      statistics_;
};

}  // namespace cutlass_tune
