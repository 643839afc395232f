// The swapped kernel's template arguments and shared memory.
#pragma once

#include "common/pipeline.cuh"
#include "epilogue/side_params.cuh"

namespace cutlass_tune {

// How many blocks share a tile, and which of them this is.
CUTLASS_DEVICE unsigned split() { return cute::cluster_shape().x; }
CUTLASS_DEVICE unsigned rank() { return cute::block_rank_in_cluster(); }

// TileM and TileN are the problem's. Each consumer warpgroup takes 64 of B's columns, as the rows
// of its MMAs. In a gated pair, each half of those columns comes from its own weight.
template <class Math_, gmma::Major MajorA, gmma::Major MajorB, int TileM, int TileN, int TileK,
          int Stages, int Products, class Weights_>
struct SwappedConfig : NoExperts, Uncombined, NoHeads {
  using Arguments = Params;
  using Math = Math_;
  using Weights = Weights_;
  using Sum = typename Math::Sum;

  static constexpr gmma::Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr int kTileM = TileM, kTileN = TileN, kTileK = TileK, kStages = Stages;
  static constexpr bool kSwapped = true;
  static constexpr int kProducts = Products, kOutN = TileN / Products;
  static constexpr int kConsumers = TileN / 64 * 128;  // threads; the producer's warp comes after
  static constexpr int kSlabs = 1, kSlabRegisters = TileM / 2;
  using Accumulator = Sum[kSlabs][kSlabRegisters];

  static_assert(TileN % 64 == 0 && Stages >= 2);
};

// Weights that the MMAs read from shared memory. The folder `widening` has other kinds.
struct PlainWeights {
  template <class C>
  using Layout = OperandTile<C::kMajorB, C::kTileN, C::kTileK, C::Math::kBytes, 1, kWeights<C>>;

  template <class C>
  struct Tile : Layout<C> {
    // `part` is which weight of a gated pair.
    CUTLASS_DEVICE static void load(const Params& p, uint64_t* barrier, char* tile, int col, int k,
                                    int batch, int part) {
      Layout<C>::load(p.b[part], barrier, tile, col, k, batch, 0, part);
    }

    CUTLASS_DEVICE static void prefetch(const Params& p, int col, int k, int batch, int part) {
      Layout<C>::prefetch(p.b[part], col, k, batch);
    }

    // Of its warp's 16 columns, the first or the second of which this thread has sums.
    CUTLASS_DEVICE static int column(int which) { return lane_id() / 4 + 8 * which; }
  };
};

// The generated source asserts that it fits the launch's shared memory.
template <class C>
struct SwappedStorage {
  using Left = typename C::Weights::template Tile<C>;
  using Right = OperandTile<C::kMajorA, C::kTileM, C::kTileK, C::Math::kBytes, 1>;

  char a[C::kStages][Left::kBytes];  // the MMAs' A, which is the problem's B
  char b[C::kStages][Right::kBytes];
  cutlass::arch::ClusterTransactionBarrier full[C::kStages];
  cutlass::arch::ClusterBarrier empty[C::kStages];
  StageScales<C> scales[C::kStages];

  // After the main loop, the stages hold this block's sums, as rows of the output.
  static constexpr int kPitch = C::kTileN + 4;  // spreads a warp's writes over all banks
  static_assert(C::kTileM * kPitch * 4 <= sizeof(a) + sizeof(b));
  CUTLASS_DEVICE typename C::Sum* sums() { return reinterpret_cast<typename C::Sum*>(this); }

  CUTLASS_DEVICE void init_barriers() {
    for (int stage = 0; stage < C::kStages; ++stage) {
      full[stage].init(1 + StageScales<C>::kLoaders);
      empty[stage].init(C::kConsumers / 32);
    }
    cutlass::arch::fence_barrier_init();
  }

  CUTLASS_DEVICE void release(int stage) {
    if (lane_id() == 0) empty[stage].arrive();
  }
};

}  // namespace cutlass_tune
