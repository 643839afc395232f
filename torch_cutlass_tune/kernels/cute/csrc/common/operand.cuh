// One operand's tile in shared memory: how TMA fills it and how wgmma reads it.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// EVICT_FIRST on weights looks 8% faster while a few sets rotate, only because it leaves them in
// L2. Over 500 MB of weights it gains nothing.
constexpr auto kCacheHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// `Extent` is the tile's size along M (for A) or N (for B). `Sharers` blocks of a cluster need the
// same tile: each loads a slice and multicasts it. launch.py makes tensor maps with these boxes.
//
// A tile is a row of panels, each one swizzle span wide along the contiguous dimension:
//   K-major:  TileK / kSpan panels of Extent lines
//   MN-major: Extent / kSpan panels of TileK lines
//
// It is filled from `Parts` tensors, which lie one after the other along the extent.
template <gmma::Major Major, int Extent, int TileK, int ElementBytes, int Sharers, int Parts = 1>
struct OperandTile {
  static constexpr bool kKMajor = Major == gmma::Major::K;
  static constexpr int kSpan = kKMajor ? 128 / ElementBytes : Extent / Parts % 64 ? 32 : 64;
  static constexpr int kLineBytes = kSpan * ElementBytes;
  static constexpr int kLines = kKMajor ? Extent : TileK;
  static constexpr int kPanels = (kKMajor ? TileK : Extent) / kSpan;
  static constexpr int kPanelBytes = kLines * kLineBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kPartLines = kKMajor ? kLines / Parts : kLines;
  static constexpr int kPartPanels = kKMajor ? kPanels : kPanels / Parts;
  static constexpr int kSliceLines = kPartLines / Sharers;

  static_assert(Parts * kPartPanels * kPartLines * kSpan == Extent * TileK);
  static_assert(kKMajor || ElementBytes == 2, "wgmma transposes only 16-bit elements");
  static_assert(kSliceLines % 8 == 0, "a slice must start where the swizzle pattern repeats");

  // Where the slice of the sharer with this rank begins.
  CUTLASS_DEVICE static int first_line(int rank) { return Sharers > 1 ? rank * kSliceLines : 0; }

  CUTLASS_DEVICE static void load(const cute::TmaDescriptor& map, uint64_t* barrier, char* tile,
                                  int mn, int k, int batch, int rank, int part = 0) {
    tile += part * (kKMajor ? kPartLines * kLineBytes : kPartPanels * kPanelBytes);
    const int line = first_line(rank);
    const int outer = (kKMajor ? mn : k) + line;
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPartPanels; ++panel) {
      char* to = tile + panel * kPanelBytes + line * kLineBytes;
      const int inner = (kKMajor ? k : mn) + panel * kSpan;
      if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11, kCacheHint, to, inner, outer,
                                               batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kCacheHint, to, inner, outer, batch);
      }
    }
  }

  // Brings what `load` would into L2.
  CUTLASS_DEVICE static void prefetch(const cute::TmaDescriptor& map, int mn, int k, int batch,
                                      int rank = 0) {
    const int outer = (kKMajor ? mn : k) + first_line(rank);
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < kPartPanels; ++panel) {
      const int inner = (kKMajor ? k : mn) + panel * kSpan;
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, inner, outer, batch);
    }
  }

  // The wgmma descriptor of a tile's first element. Its fields count in 16 bytes.
  CUTLASS_DEVICE static uint64_t descriptor(const char* tile) {
    constexpr uint64_t kLeadingOffset = kKMajor ? 1 : kPanelBytes / 16;
    constexpr uint64_t kStrideOffset = 8 * kLineBytes / 16;
    constexpr auto kSwizzle = kLineBytes == 128 ? gmma::LayoutType::B128 : gmma::LayoutType::B64;
    const uint32_t address = (cute::cast_smem_ptr_to_uint(tile) & 0x3FFFF) / 16;
    return address | kLeadingOffset << 16 | kStrideOffset << 32 | uint64_t(kSwizzle) << 62;
  }

  // What to add to that descriptor to start at element (mn, k).
  CUTLASS_DEVICE static constexpr uint32_t offset(int mn, int k) {
    const int inner = kKMajor ? k : mn, line = kKMajor ? mn : k;
    return (inner / kSpan * kPanelBytes + line * kLineBytes + inner % kSpan * ElementBytes) / 16;
  }
};

template <class C>
using TileA = OperandTile<C::kMajorA, C::kTileM, C::kTileK, C::Math::kBytes, C::kClusterN>;
template <class C>
using TileB =
    OperandTile<C::kMajorB, C::kTileN, C::kTileK, C::Math::kBytes, C::kClusterM, kWeights<C>>;

}  // namespace cutlass_tune
