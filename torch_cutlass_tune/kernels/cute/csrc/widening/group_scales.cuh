// The scales and shifts of an 8-bit weight's groups of K, with any strides.
//
// Each thread reads those of its two columns from global memory, one block of K ahead of their use.
#pragma once

#include "common/work.cuh"
#include "widening/codes.cuh"

namespace cutlass_tune {

// A zero point is subtracted from the code, and an offset is added to the scaled code.
enum class Shifts { None, ZeroPoints, Offsets };

struct Unscaled {
  template <class C>
  struct Reader {
    CUTLASS_DEVICE Reader(const Params&, const Work&, int, int, int) {}
    CUTLASS_DEVICE void begin(int) {}
    CUTLASS_DEVICE uint32_t apply(uint32_t pair, int, int) const { return pair; }
  };
};

template <class Element, int Group, class Scale, Shifts Kind, class Shift>
struct GroupScales {
  // Scales of another type are applied in float32, or they would lose bits or range.
  static constexpr bool kIn16Bits =
      cute::is_same_v<Scale, Element> &&
      (cute::is_same_v<Shift, Element> || cute::is_same_v<Shift, int8_t>);

  template <class C>
  class Reader {
    static constexpr int kGroups = (C::kTileK - 1) / Group + 1;  // in a stage
    using Value = cute::conditional_t<kIn16Bits, uint32_t, float>;

   public:
    // A column beyond the edge reads the last one instead, and is never stored.
    CUTLASS_DEVICE Reader(const Params& p, const Work& work, int part, int first, int second)
        : scales_(p.scales[part]),
          shifts_(p.shifts[part]),
          columns_{min(first, p.n - 1), min(second, p.n - 1)},
          last_((p.k - 1) / Group) {
      fetch(work.first_k_block);
    }

    CUTLASS_DEVICE void begin(int block) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        scale_[i] = value_of(next_scale_[i]);
        if constexpr (Kind != Shifts::None) shift_[i] = value_of(next_shift_[i]);
      }
      fetch(block + 1);
    }

    // To two codes at `k` within the stage, of the thread's first or second column.
    CUTLASS_DEVICE uint32_t apply(uint32_t pair, int k, int column) const {
      const int i = k / Group * 2 + column;
      if constexpr (kIn16Bits) {
        if constexpr (Kind == Shifts::ZeroPoints) pair = Pairs<Element>::sub(pair, shift_[i]);
        if constexpr (Kind == Shifts::Offsets)
          return Pairs<Element>::fma(pair, scale_[i], shift_[i]);
        return Pairs<Element>::mul(pair, scale_[i]);
      } else {
        const float2 codes = Packed<Element>::widen(pair);
        return Packed<Element>::from({scaled(codes.x, i), scaled(codes.y, i)});
      }
    }

   private:
    template <class Stored>
    CUTLASS_DEVICE static Value value_of(Stored x) {
      if constexpr (kIn16Bits) {
        return Packed<Element>::from({float(x), float(x)});
      } else {
        return float(x);
      }
    }

    CUTLASS_DEVICE float scaled(float code, int i) const {
      if constexpr (Kind == Shifts::ZeroPoints) code -= shift_[i];
      return Kind == Shifts::Offsets ? fmaf(code, scale_[i], shift_[i]) : code * scale_[i];
    }

    template <class Stored>
    CUTLASS_DEVICE static Stored element(const SideParams& from, int group, int column) {
      return static_cast<const Stored*>(
          from.data)[group * from.row_stride + column * from.col_stride];
    }

    CUTLASS_DEVICE void fetch(int block) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = min(int(unsigned(block) * C::kTileK / Group) + i / 2, last_);
        next_scale_[i] = element<Scale>(scales_, group, columns_[i % 2]);
        if constexpr (Kind != Shifts::None) {
          next_shift_[i] = element<Shift>(shifts_, group, columns_[i % 2]);
        }
      }
    }

    const SideParams &scales_, &shifts_;
    int columns_[2], last_;
    Scale next_scale_[2 * kGroups];
    Shift next_shift_[2 * kGroups];
    Value scale_[2 * kGroups], shift_[2 * kGroups];
  };
};

}  // namespace cutlass_tune
