// Statistics of whole rows, from tiles that each hold a part of them.
//
// A warp leaves its tile's totals in the workspace, and counts itself. The last one to come for
// those rows merges all totals in the order of their tiles, so results repeat. None waits.
#pragma once

#include "common/counter.cuh"
#include "common/work.cuh"
#include "epilogue/totals.cuh"

namespace cutlass_tune {

// `Lanes` neighbouring lanes share a row. `Program` has the type `Statistics` (Totals), and the
// function `conclude`, which writes a row's outputs.
template <class C, class Program, int Lanes>
class RowStatistics {
  using Statistics = typename Program::Statistics;
  static constexpr int kWords = Statistics::kWords;
  static_assert(32 % Lanes == 0);

 public:
  // `first` is the warp's first row, which also names its counter. It has none if that is M or
  // more.
  CUTLASS_DEVICE RowStatistics(const typename C::Arguments& p, const Tile& tile, int first)
      : p_(p), tile_(tile), first_(first), seen_(counter().peek()) {}

  // Called by the first `present` lanes of those that share the row.
  CUTLASS_DEVICE void leave(Statistics own, int row, bool is_stored, int present = Lanes) const {
    gather(own, present);
    if (lane_id() % Lanes || !is_stored || row >= p_.m || tile_.col >= p_.n) return;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWords; ++i) __stcg(words(row, tile_.col / C::kOutN) + i, own.words[i]);
  }

  // Called by the whole warp, once it has left the totals of all its rows.
  CUTLASS_DEVICE bool is_last() const {
    if (first_ >= p_.m || tile_.col >= p_.n || counter().arrive(seen_) != tiles() - 1) return false;
    counter().retire();
    return true;
  }

  // For this lane's rows `row(i)` that lie before `end`, with `InFlight` tiles of each at a time.
  template <int Rows, int InFlight, class Row>
  CUTLASS_DEVICE void conclude(int end, Row row) const {
    Statistics all[Rows];
    CUTLASS_PRAGMA_NO_UNROLL
    for (int start = lane_id() % Lanes; start < tiles(); start += InFlight * Lanes) {
      Statistics parts[Rows][InFlight];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Rows * InFlight; ++i) {
        const int tile = start + i / Rows * Lanes;
        if (tile >= tiles() || row(i % Rows) >= end) continue;
        const float* from = words(row(i % Rows), tile);
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kWords; ++j) parts[i % Rows][i / Rows].words[j] = __ldcg(from + j);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Rows * InFlight; ++i) all[i % Rows].merge(parts[i % Rows][i / Rows]);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Rows; ++i) {
      gather(all[i], Lanes);
      float results[Statistics::kCount];
      all[i].results(results);
      if (lane_id() % Lanes == 0 && row(i) < end) Program::conclude(p_, number(row(i)), results);
    }
  }

 private:
  CUTLASS_DEVICE int tiles() const { return (p_.n - 1) / C::kOutN + 1; }
  CUTLASS_DEVICE size_t number(int row) const { return row_number<C>(p_, tile_.batch, row); }
  CUTLASS_DEVICE Counter counter() const { return {p_.row_counters, number(first_), p_.tag}; }

  CUTLASS_DEVICE float* words(int row, int tile) const {
    return static_cast<float*>(p_.row_totals) + (number(row) * tiles() + tile) * kWords;
  }

  // Into the first lane.
  CUTLASS_DEVICE static void gather(Statistics& own, int present) {
    const unsigned mask = ~0u >> (32 - present) << (lane_id() & -Lanes);
    CUTLASS_PRAGMA_UNROLL
    for (int apart = 1; apart < Lanes; apart *= 2) {
      Statistics other;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const float word = __shfl_down_sync(mask, own.words[i], apart, Lanes);
        if (lane_id() % Lanes + apart < present) other.words[i] = word;
      }
      own.merge(other);
    }
  }

  const typename C::Arguments& p_;
  Tile tile_;
  int first_;
  Counter::Count seen_;
};

// In its place, for a program without statistics.
struct NoRowStatistics {
  template <class Arguments>
  CUTLASS_DEVICE NoRowStatistics(const Arguments&, const Tile&, int) {}
};

template <class C, class Program, int Lanes>
using RowStatisticsOf = cute::conditional_t<(Program::Statistics::kCount > 0),
                                            RowStatistics<C, Program, Lanes>, NoRowStatistics>;

}  // namespace cutlass_tune
