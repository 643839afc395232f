// Statistics of whole rows, from tiles that each hold a part of them, with no second launch.
//
// A warp leaves its tile's totals in the workspace, and counts itself. The last one to come for
// those rows merges all totals in a fixed order, so results repeat. No warp waits for another.
//
// A fence before the count would cost 3 us. In its place each word carries a mark. Its reader looks
// again if the write is still on its way, and then removes it.
#pragma once

#include "common/counter.cuh"
#include "common/work.cuh"
#include "epilogue/totals.cuh"

namespace cutlass_tune {

// `Lanes` neighbouring lanes share a row. Rows count from the top of the matrix.
template <class C, class Program, int Lanes>
class RowStatistics {
  using Statistics = typename Program::Statistics;
  using Word = unsigned long long;
  static constexpr int kWords = Statistics::kWords;

 public:
  // `first` is the warp's first row, which also names its counter. It has none if that is M.
  CUTLASS_DEVICE RowStatistics(const typename C::Arguments& p, const Tile& tile, int first)
      : p_(p), tile_(tile), first_(first), seen_(counter().peek()) {}

  // Or a write of less than a sector would make its reader wait for device memory.
  CUTLASS_DEVICE void prefetch(int row) const {
    asm volatile("prefetch.L2 [%0];" ::"l"(word(tile_.col / C::kOutN, 0, row)));
  }

  // Called by the first `present` lanes of those that share the row.
  CUTLASS_DEVICE void leave(Statistics own, int row, bool is_stored, int present) const {
    own.template gather<Lanes>(present);
    if (lane_id() % Lanes || !is_stored) return;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWords; ++i) {
      *word(tile_.col / C::kOutN, i, row) = Word(mark()) << 32 | __float_as_uint(own.words[i]);
    }
  }

  // Called by the whole warp, once it has left all its totals. This lane's rows lie `step` apart,
  // from `start` up to `end`, and it merges `Rows` of them at a time.
  template <int Rows>
  CUTLASS_DEVICE void finish(int start, int step, int end) const {
    if (first_ >= p_.m || counter().template arrive<false>(seen_) != tiles() - 1) return;
    counter().retire();
    CUTLASS_PRAGMA_NO_UNROLL
    for (; start < end; start += Rows * step) {
      Statistics all[Rows];
      merge(start, step, end, all);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const int row = start + i * step;
        all[i].template gather<Lanes>();
        if (lane_id() % Lanes == 0 && row < end) Program::conclude(p_, number(row), all[i].words);
      }
    }
  }

 private:
  CUTLASS_DEVICE int tiles() const { return (p_.n - 1) / C::kOutN + 1; }
  CUTLASS_DEVICE size_t number(int row) const { return row_number<C>(p_, tile_.batch, row); }
  CUTLASS_DEVICE Counter counter() const { return {p_.row_counters, number(first_), p_.tag}; }
  CUTLASS_DEVICE uint32_t mark() const { return uint32_t(p_.tag) | 1u << 31; }

  CUTLASS_DEVICE volatile Word* word(int tile, int which, int row) const {
    return word_of<Word, Statistics>(p_, tile, which, number(row));
  }

  // This lane's share of the tiles.
  template <int Rows>
  CUTLASS_DEVICE void merge(int start, int step, int end, Statistics (&all)[Rows]) const {
    constexpr int kInFlight = 4;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = lane_id() % Lanes; first < tiles(); first += kInFlight / Rows * Lanes) {
      auto each = [&](auto visit) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int tile = first + i / Rows * Lanes, row = start + i % Rows * step;
          if (tile >= tiles() || row >= end) continue;
          CUTLASS_PRAGMA_UNROLL
          for (int j = 0; j < kWords; ++j) visit(i, j, word(tile, j, row));
        }
      };
      Word found[kInFlight][kWords];
      Statistics parts[kInFlight];
      for (bool is_late = true; is_late;) {
        is_late = false;
        each([&](int i, int j, volatile Word* at) { found[i][j] = *at; });
        each([&](int i, int j, volatile Word*) {
          is_late |= uint32_t(found[i][j] >> 32) != mark();
          parts[i].words[j] = __uint_as_float(uint32_t(found[i][j]));
        });
      }
      each([&](int, int, volatile Word* at) { *at = 0; });
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) all[i % Rows].merge(parts[i]);
    }
  }

  const typename C::Arguments& p_;
  Tile tile_;
  int first_;
  Counter::Count seen_;
};

// In its place, for a program without statistics.
struct NoRowStatistics {
  CUTLASS_DEVICE NoRowStatistics(const Params&, const Tile&, int) {}
};

}  // namespace cutlass_tune
