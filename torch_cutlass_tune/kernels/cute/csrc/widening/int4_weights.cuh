// A tile of the weights of aten._weight_int4pack_mm, with their scales and offsets.
//
// For 8 columns by 128 of K there are 512 bytes: four words for each lane, `Packing` of them side
// by side. A word is the lane's part of one column in two fragments. So nothing is shuffled.
#pragma once

#include "widening/codes.cuh"
#include "widening/widening_loop.cuh"

namespace cutlass_tune {

template <int Packing, int Group>
struct Int4Weights {
  template <class C>
  struct Tile {
    static constexpr int kColumnBytes = C::kTileK / 2, kGroups = (C::kTileK - 1) / Group + 1;
    static constexpr int kCodeBytes = C::kTileN * kColumnBytes;
    // After the codes come the scales: a word for each weight, group and column, in that order.
    static constexpr int kBytes = (kCodeBytes + C::kTileN * kGroups * 4 + 1023) / 1024 * 1024;
    static_assert(C::kTileK % 128 == 0);

    CUTLASS_DEVICE static void load(const Params& p, uint64_t* barrier, char* tile, int col, int k,
                                    int, int part) {
      using Copy = cute::SM90_TMA_LOAD_3D;
      const int before = part * C::kOutN;
      Copy::copy(&p.b[part], barrier, kCacheHint, tile + before * kColumnBytes, 0, k / 128,
                 col / 8);
      Copy::copy(&p.scale_maps[part], barrier, kCacheHint, tile + kCodeBytes + before * kGroups * 4,
                 col, k / Group, 0);
    }

    CUTLASS_DEVICE static void prefetch(const Params& p, int col, int k, int, int part) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&p.b[part], 0, k / 128, col / 8);
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&p.scale_maps[part], col, k / Group, 0);
    }

    CUTLASS_DEVICE static int column(int which) { return lane_id() / 4 + 8 * which; }

    class Reader {
     public:
      CUTLASS_DEVICE Reader(const Params&, const Work&) {}
      CUTLASS_DEVICE void begin(int) {}

      CUTLASS_DEVICE void read(const char* tile, int k, Fragment& fragment) {
        const int first = threadIdx.x / 32 * 16;
        const int part = C::kProducts > 1 && first >= C::kOutN;
        CUTLASS_PRAGMA_UNROLL
        for (int which = 0; which < 2; ++which) {
          if (k % (32 * Packing) == 0) {
            const char* run = tile + (first + 8 * which) * kColumnBytes + 4 * k;
            words_[which] = reinterpret_cast<const Words*>(run)[lane_id()];
          }
          if (k % Group == 0) {
            const int place = (part * (kGroups - 1) + k / Group) * C::kOutN + first + column(which);
            const uint32_t both = reinterpret_cast<const uint32_t*>(tile + kCodeBytes)[place];
            scales_[which] = __byte_perm(both, 0, 0x1010);
            offsets_[which] = __byte_perm(both, 0, 0x3232);
          }
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t word = words_[i % 2].at[k / 32 % Packing] >> (k % 32 / 2 + i / 2 * 4);
          fragment[i] =
              Pairs<__nv_bfloat16>::fma(widen_nibbles(word), scales_[i % 2], offsets_[i % 2]);
        }
      }

     private:
      struct alignas(4 * Packing) Words {
        uint32_t at[Packing];
      };

      Words words_[2];
      uint32_t scales_[2], offsets_[2];
    };
  };
};

}  // namespace cutlass_tune
