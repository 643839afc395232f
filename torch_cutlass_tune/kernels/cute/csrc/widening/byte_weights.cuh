// A tile of 8-bit weights: how TMA brings it, and how a thread reads its fragments from it.
#pragma once

#include "widening/group_scales.cuh"
#include "widening/widening_loop.cuh"

namespace cutlass_tune {

// Each weight's part of the tile is a row of panels, as in operand.cuh.
template <class Element, class Code, class Scales>
struct ByteWeights {
  template <class C>
  struct Tile {
    static constexpr bool kKMajor = C::kMajorB == gmma::Major::K;
    static constexpr int kInner = kKMajor ? C::kTileK : C::kOutN;
    static constexpr int kLines = kKMajor ? C::kOutN : C::kTileK;
    static constexpr int kSpan = kInner % 128 == 0 ? 128 : kInner % 64 == 0 ? 64 : 32;
    static constexpr int kPanelBytes = kLines * kSpan, kPartBytes = kLines * kInner;
    static constexpr int kBytes = kPartBytes * C::kProducts;

    CUTLASS_DEVICE static void load(const Params& p, uint64_t* barrier, char* tile, int col, int k,
                                    int batch, int part) {
      CUTLASS_PRAGMA_UNROLL
      for (int inner = 0; inner < kInner; inner += kSpan) {
        cute::SM90_TMA_LOAD_3D::copy(&p.b[part], barrier, kCacheHint,
                                     tile + part * kPartBytes + inner * kLines,
                                     (kKMajor ? k : col) + inner, kKMajor ? col : k, batch);
      }
    }

    CUTLASS_DEVICE static void prefetch(const Params& p, int col, int k, int batch, int part) {
      CUTLASS_PRAGMA_UNROLL
      for (int inner = 0; inner < kInner; inner += kSpan) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&p.b[part], (kKMajor ? k : col) + inner,
                                               kKMajor ? col : k, batch);
      }
    }

    // A transposing load moves 16 bits at a time, which gives a thread neighbouring columns.
    CUTLASS_DEVICE static int column(int which) {
      return kKMajor ? lane_id() / 4 + 8 * which : lane_id() / 4 * 2 + which;
    }

    class Reader {
     public:
      CUTLASS_DEVICE Reader(const Params& p, const Work& work)
          : scales_(p, work, part(), work.tile.col + first() + column(0),
                    work.tile.col + first() + column(1)) {}

      CUTLASS_DEVICE void begin(int block) { scales_.begin(block); }

      CUTLASS_DEVICE void read(const char* tile, int k, Fragment& fragment) {
        tile += part() * kPartBytes;
        if (!kKMajor && k % 32 == 0) {
          const char* line = tile + offset(lane_id(), first()) + k * kSpan;
          cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(line), words_[0],
                                        words_[1], words_[2], words_[3]);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          uint32_t bytes;
          if constexpr (kKMajor) {
            const char* own = tile + offset(first() + column(0), k) + lane_id() % 4 * 2;
            bytes = *reinterpret_cast<const uint16_t*>(own + i % 2 * 8 * kSpan + i / 2 * 8);
          } else {
            bytes = __byte_perm(words_[k / 8 % 4 + i / 2], 0, i % 2 ? 0x4431 : 0x4420);
          }
          fragment[i] = scales_.apply(Code::template widen<Element>(bytes), k, i % 2);
        }
      }

     private:
      // The warp's 16 columns lie in one weight's part, from `first` on.
      CUTLASS_DEVICE static int part() { return C::kProducts > 1 && threadIdx.x >= 2 * C::kOutN; }
      CUTLASS_DEVICE static int first() { return threadIdx.x / 32 * 16 - part() * C::kOutN; }

      // Of 16 bytes of a line, after TMA's swizzle.
      CUTLASS_DEVICE static unsigned offset(unsigned line, unsigned inner) {
        const unsigned swizzle = line * kSpan / 128 % (kSpan / 16) * 16;
        return inner / kSpan * kPanelBytes + line * kSpan + (inner % kSpan ^ swizzle);
      }

      typename Scales::template Reader<C> scales_;
      uint32_t words_[4];
    };
  };
};

}  // namespace cutlass_tune
