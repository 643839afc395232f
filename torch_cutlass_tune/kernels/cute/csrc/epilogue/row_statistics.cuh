// Statistics of whole rows, from tiles that each hold a part of them.
//
// A warp leaves its tile's totals in the workspace, and counts itself. The last one to come from
// a group of tiles merges their totals in a fixed order, so results repeat. If there are several
// groups, it leaves theirs and counts itself again, a level higher. No warp waits for another.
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
  static constexpr int kFan = 8 * Lanes, kLevels = 4;  // as in statistics.py
  static_assert(32 % Lanes == 0 && kFan >= 32);

 public:
  // `first` is the warp's first row, which also names its counter. It has none if that is M or
  // more.
  CUTLASS_DEVICE RowStatistics(const typename C::Arguments& p, const Tile& tile, int first)
      : p_(p),
        tile_(tile),
        first_(first),
        seen_(counter(0, min(this->tile(), tiles() - 1)).peek()) {}

  // Or a write of less than a sector would make its readers wait for device memory.
  CUTLASS_DEVICE void prefetch(int row) const {
    asm volatile("prefetch.L2 [%0];" ::"l"(words(row, tile())));
  }

  // Called by the first `present` lanes of those that share the row.
  CUTLASS_DEVICE void leave(Statistics own, int row, bool is_stored, int present = Lanes) const {
    gather(own, present);
    if (lane_id() % Lanes || !is_stored || row >= p_.m || tile_.col >= p_.n) return;
    write(own, row, tile());
  }

  // Called by the whole warp, once it has left the totals of all its rows. This lane's are
  // `row(0)`, `row(1)` and so on, up to `end`. It merges `Rows` at a time, with `InFlight` tiles of
  // each.
  template <int Rows, int InFlight, class Row>
  CUTLASS_DEVICE void finish(int end, Row row) const {
    if (first_ >= p_.m || tile_.col >= p_.n) return;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int level = 0, apart = 1;; ++level, apart *= kFan) {
      const int start = tile() & -(apart * kFan), stop = min(start + apart * kFan, tiles());
      const Counter own = counter(level, start);
      if (own.arrive(level ? own.peek() : seen_) != (stop - 1 - start) / apart) return;
      own.retire();
      const bool is_whole = stop - start == tiles();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int next = 0; row(next) < end; next += Rows) {
        Statistics all[Rows];
        merge<InFlight>(start, stop, apart, end, [&](int i) { return row(next + i); }, all);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < Rows; ++i) {
          gather(all[i], Lanes);
          if (lane_id() % Lanes || row(next + i) >= end) continue;
          is_whole ? conclude(all[i], row(next + i)) : write(all[i], row(next + i), start);
        }
      }
      if (is_whole) return;
    }
  }

 private:
  CUTLASS_DEVICE int tile() const { return tile_.col / C::kOutN; }
  CUTLASS_DEVICE int tiles() const { return (p_.n - 1) / C::kOutN + 1; }
  CUTLASS_DEVICE size_t number(int row) const { return row_number<C>(p_, tile_.batch, row); }

  // Of the group that holds this tile.
  CUTLASS_DEVICE Counter counter(int level, int tile) const {
    const size_t group = number(first_) * ((tiles() - 1) / kFan + 1) + tile / kFan;
    return {p_.row_counters, group * kLevels + level, p_.tag};
  }

  CUTLASS_DEVICE float* words(int row, int tile) const {
    const size_t place = size_t(tile) * p_.batch * p_.m + number(row);
    return static_cast<float*>(p_.row_totals) + place * kWords;
  }

  CUTLASS_DEVICE void write(const Statistics& own, int row, int tile) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWords; ++i) __stcg(words(row, tile) + i, own.words[i]);
  }

  CUTLASS_DEVICE void conclude(const Statistics& all, int row) const {
    float results[Statistics::kCount];
    all.results(results);
    Program::conclude(p_, number(row), results);
  }

  // This lane's share of the totals that lie `apart`, from tile `start` up to `stop`.
  template <int InFlight, int Rows, class Row>
  CUTLASS_DEVICE void merge(int start, int stop, int apart, int end, Row row,
                            Statistics (&all)[Rows]) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (start += lane_id() % Lanes * apart; start < stop; start += InFlight * Lanes * apart) {
      Statistics parts[InFlight][Rows];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < InFlight * Rows; ++i) {
        const int tile = start + i / Rows * Lanes * apart;
        if (tile >= stop || row(i % Rows) >= end) continue;
        const float* from = words(row(i % Rows), tile);
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kWords; ++j) parts[i / Rows][i % Rows].words[j] = __ldcg(from + j);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < InFlight * Rows; ++i) all[i % Rows].merge(parts[i / Rows][i % Rows]);
    }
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
