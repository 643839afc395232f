// Statistics of a part of a row, which can be merged with those of another part.
#pragma once

#include "epilogue/functions.cuh"

namespace cutlass_tune {

// In each, `nothing` is the value that changes no result.
struct RowSum {
  static constexpr int kWords = 1;
  CUTLASS_DEVICE static float nothing() { return 0; }
  CUTLASS_DEVICE static void clear(float* own) { own[0] = 0; }
  CUTLASS_DEVICE static void merge(float* own, const float* other) { own[0] += other[0]; }

  template <int Count>
  CUTLASS_DEVICE static void add(float* own, const float (&values)[Count]) {
    CUTLASS_PRAGMA_UNROLL
    for (float value : values) own[0] += value;
  }
};

struct RowMax {
  static constexpr int kWords = 1;
  CUTLASS_DEVICE static float nothing() { return __uint_as_float(0xFF800000); }
  CUTLASS_DEVICE static void clear(float* own) { own[0] = nothing(); }
  CUTLASS_DEVICE static void merge(float* own, const float* other) {
    own[0] = maximum(own[0], other[0]);
  }

  template <int Count>
  CUTLASS_DEVICE static void add(float* own, const float (&values)[Count]) {
    CUTLASS_PRAGMA_UNROLL
    for (float value : values) own[0] = maximum(own[0], value);
  }
};

// The greatest value, and the sum of exp(value - greatest). An infinite one is not subtracted.
struct RowSumExp {
  static constexpr int kWords = 2;
  CUTLASS_DEVICE static float nothing() { return RowMax::nothing(); }
  CUTLASS_DEVICE static void clear(float* own) { own[0] = nothing(), own[1] = 0; }

  CUTLASS_DEVICE static void merge(float* own, const float* other) {
    const float before = own[0];
    RowMax::merge(own, other);
    own[1] = own[1] * shifted(before, own[0]) + other[1] * shifted(other[0], own[0]);
  }

  template <int Count>
  CUTLASS_DEVICE static void add(float* own, const float (&values)[Count]) {
    const float before = own[0];
    RowMax::add(own, values);
    own[1] *= shifted(before, own[0]);
    CUTLASS_PRAGMA_UNROLL
    for (float value : values) own[1] += shifted(value, own[0]);
  }

 private:
  CUTLASS_DEVICE static float shifted(float value, float greatest) {
    return flushed_power_of_two((value - (isinf(greatest) ? 0 : greatest)) * 1.44269504f);
  }
};

// A program's `conclude` takes the words of a whole row's totals, and writes that row's outputs.
template <class... Each>
struct Totals {
  static constexpr int kCount = sizeof...(Each), kWords = (0 + ... + Each::kWords);
  float words[kWords + !kWords];

  CUTLASS_DEVICE Totals() {
    each([&](auto kind, int, int at) { kind.clear(words + at); });
  }

  // `value(i, j)` is the i-th value of the j-th statistic. Only the first `used` count.
  template <int Count, class Value>
  CUTLASS_DEVICE void add(int used, Value value) {
    each([&](auto kind, int place, int at) {
      float values[Count];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Count; ++i) values[i] = i < used ? value(i, place) : kind.nothing();
      kind.add(words + at, values);
    });
  }

  CUTLASS_DEVICE void merge(const Totals& other) {
    each([&](auto kind, int, int at) { kind.merge(words + at, other.words + at); });
  }

  // Called by the first `present` of `Lanes` neighbouring lanes. The first gets the totals of all.
  template <int Lanes>
  CUTLASS_DEVICE void gather(int present = Lanes) {
    static_assert(32 % Lanes == 0);
    const unsigned mask = ~0u >> (32 - present) << (lane_id() & -Lanes);
    CUTLASS_PRAGMA_UNROLL
    for (int apart = 1; apart < Lanes; apart *= 2) {
      Totals other;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const float word = __shfl_down_sync(mask, words[i], apart, Lanes);
        if (lane_id() % Lanes + apart < present) other.words[i] = word;
      }
      merge(other);
    }
  }

 private:
  template <class Visit>
  CUTLASS_DEVICE static void each(Visit visit) {
    [[maybe_unused]] int place = 0, at = 0;
    ((visit(Each{}, place++, at), at += Each::kWords), ...);
  }
};

// Where one of a tile's words for the row with this `row_number` lies in the workspace.
template <class Word, class Statistics, class Arguments>
CUTLASS_DEVICE Word* word_of(const Arguments& p, int tile, int which, size_t row) {
  const size_t plane = size_t(tile) * Statistics::kWords + which;
  return static_cast<Word*>(p.row_totals) + plane * p.batch * p.m + row;
}

}  // namespace cutlass_tune
