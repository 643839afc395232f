// Fills A's tile with rows from anywhere in a matrix, which Hopper's TMA cannot do.
#pragma once

#include "common/pipeline.cuh"
#include "common/work.cuh"

namespace cutlass_tune {

// Each of 128 threads copies 16 bytes of every 16th line. A source of -1 gives zeros.
template <class C>
class Gather {
  using Layout = TileA<C>;
  static constexpr int kRows = C::kTileM / 16;

 public:
  CUTLASS_DEVICE void begin(const typename C::Arguments& p, const Tile& tile) {
    const int* sources = static_cast<const int*>(p.gather) + (tile.batch - p.m);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const int row = tile.row + threadIdx.x / 8 + 16 * i;
      sources_[i] = row < p.m ? sources[row] : -1;
    }
  }

  // Each thread arrives at `full` once its copies have landed.
  CUTLASS_DEVICE void load(const typename C::Arguments& p, const void* full, char* tile,
                           int k) const {
    const unsigned line = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const uint32_t to = cute::cast_smem_ptr_to_uint(tile) + line * 128 + (chunk ^ line % 8) * 16;
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      const unsigned own = k + panel * Layout::kSpan + chunk * 16 / C::Math::kBytes;
      const char* from = static_cast<const char*>(p.gathered) + own * C::Math::kBytes;
      const unsigned rows = own < p.k ? p.gathered_rows : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const unsigned source = sources_[i];
        asm volatile(
            "{ .reg .pred zeros; setp.ge.u32 zeros, %2, %3;"
            "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(
                to + panel * Layout::kPanelBytes + i * 16 * 128),
            "l"(from + uint64_t(source) * unsigned(p.gathered_pitch)), "r"(source), "r"(rows)
            : "memory");
      }
    }
    arrive_after_copies(full);
  }

 private:
  int sources_[kRows];
};

}  // namespace cutlass_tune
