// The float32 scales of block-scaled fp8 operands, which come with each stage.
//
// Producer warps copy them element by element, so they may have any strides. Each is for 128 of K,
// and for one line of its operand or for 128 of them.
#pragma once

#include "common/pipeline.cuh"
#include "common/work.cuh"

namespace cutlass_tune {

// One operand's, for a tile of `Extent` lines from `Parts` tensors.
template <int Extent, int Parts, int Block, int Groups>
struct alignas(8) LineScales {
  static constexpr int kPartLines = Extent / Parts;
  // So many neighbouring lines share a scale wherever the tile lies.
  static constexpr int kRun = cute::min(Block, kPartLines & -kPartLines);
  static constexpr int kCount = Extent / kRun;

  float at[Groups][kCount];

  // Beyond an edge the last line or group is read instead. As a loop, the copies of one thread
  // would take longer than the stage's MMAs.
  template <int Loaders>
  CUTLASS_DEVICE void load(int loader, const BlockScaleParams& from, int part, int first_line,
                           int lines, int first_group, int last_group) {
    CUTLASS_PRAGMA_UNROLL
    for (int first_run = 0; first_run < kCount / Parts; first_run += Loaders) {
      const int run = first_run + loader;
      if (first_run + Loaders > kCount / Parts && run >= kCount / Parts) return;
      const unsigned line = min(first_line + run * kRun, lines - 1);
      const float* own = static_cast<const float*>(from.data) + line / Block * from.line_stride;
      CUTLASS_PRAGMA_UNROLL
      for (int group = 0; group < Groups; ++group) {
        const uint32_t to = cute::cast_smem_ptr_to_uint(&at[group][part * kCount / Parts + run]);
        const unsigned index = group ? min(first_group + group, last_group) : first_group;
        const float* source = own + index * from.group_stride;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(source) : "memory");
      }
    }
  }
};

// What each of a thread's sums is multiplied by, for one slab and one group of K.
template <class Left, class Right>
class Factors {
 public:
  CUTLASS_DEVICE Factors(const Left& left, const Right& right, int group, int first_row)
      : columns_(right.at[group]) {
    const unsigned row = first_row + threadIdx.x / 32 % 4 * 16 + lane_id() / 4;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float own = left.at[group][(row + 8 * half) / Left::kRun];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i) held_[half][i] = kEachColumn ? own : own * columns_[i];
    }
  }

  CUTLASS_DEVICE float operator[](int i) const {
    const int half = i / 2 % 2, column = i / 4 * 8;
    if constexpr (kEachColumn) {
      const float2 pair = reinterpret_cast<const float2*>(columns_ + column)[lane_id() % 4];
      return held_[half][0] * (i % 2 ? pair.y : pair.x);
    } else {
      return held_[half][column / Right::kRun];
    }
  }

 private:
  static constexpr bool kEachColumn = Right::kRun == 1;
  static constexpr int kHeld = kEachColumn ? 1 : Right::kCount;
  static_assert(kEachColumn || Right::kRun % 8 == 0);

  const float* columns_;
  float held_[2][kHeld];
};

// `Height` rows of A share a scale, and `Width` columns of B.
template <int Height, int Width>
struct BlockScales {
  template <class C>
  struct Stage {
    static constexpr int kLoaders = C::kSwapped ? 32 : 96;  // threads
    static constexpr int kGroups = C::kTileK / 128;

    LineScales<C::kTileM, 1, Height, kGroups> a;
    LineScales<C::kTileN, C::kProducts, Width, kGroups> b;

    // Each loader arrives at `full` once its copies have landed.
    CUTLASS_DEVICE void load(const Params& p, int loader, const Tile& tile, int block,
                             const void* full) {
      const int first = block * kGroups, last = unsigned(p.k - 1) / 128;
      a.template load<kLoaders>(loader, p.block_scales[0], 0, tile.row, p.m, first, last);
      CUTLASS_PRAGMA_UNROLL
      for (int part = 0; part < C::kProducts; ++part) {
        b.template load<kLoaders>(kLoaders - 1 - loader, p.block_scales[1 + part], part, tile.col,
                                  p.n, first, last);
      }
      arrive_after_copies(full);
    }

    CUTLASS_DEVICE auto factors(int group, int first_row) const {
      if constexpr (C::kSwapped) {
        return Factors<decltype(b), decltype(a)>(b, a, group, first_row);
      } else {
        return Factors<decltype(a), decltype(b)>(a, b, group, first_row);
      }
    }
  };
};

}  // namespace cutlass_tune
