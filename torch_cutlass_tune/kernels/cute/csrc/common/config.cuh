// What is fixed when a kernel is built (Config). `Params` arrives with each launch.
#pragma once

#include "common/base.cuh"

namespace cutlass_tune {

namespace gmma = cute::SM90::GMMA;

// Cooperative: both consumer warpgroups share a tile, half of its rows each.
// PingPong: each takes whole tiles in turn, so one's epilogue hides behind the other's MMAs.
enum class Schedule { Cooperative, PingPong };

// How the bias is addressed; see bias.cuh.
enum class BiasKind { None, Row, Matrix, Strided };

constexpr int kThreads = 384;  // one producer and two consumer warpgroups
constexpr int kConsumerWarps = 8;

// How work is divided among experts, as in core/experts.py.
enum class Routing { None, Rows, Depth, Picked };

// What a config says of experts, unless it is wrapped in `WithExperts`.
struct NoExperts {
  static constexpr Routing kRouting = Routing::None;
  static constexpr bool kGathers = false, kScatters = false, kAlternates = false;
};

// With `Alternates`, a gated pair's products are the even and the odd columns of one weight.
template <class Plain, Routing Routing_, bool Gathers, bool Scatters, bool Alternates>
struct WithExperts : Plain {
  static constexpr Routing kRouting = Routing_;
  static constexpr bool kGathers = Gathers, kScatters = Scatters, kAlternates = Alternates;
};

// What a config says of further GEMMs, unless it is wrapped in `Combined`.
struct Uncombined {
  static constexpr bool kJoined = false;
  static constexpr int kTerms = 0;
};

// A `Joined` launch has several problems, each with its own clusters. `Terms` are further products
// that are added to each problem's own; see terms.cuh.
template <class Plain, bool Joined, int Terms>
struct Combined : Plain {
  static constexpr bool kJoined = Joined;
  static constexpr int kTerms = Terms;
};

// What a config says of heads, unless it is wrapped in `WithHeads`.
struct NoHeads {
  static constexpr int kHead = 0;
  static constexpr bool kReadsPartners = false, kSumsHeads = false;
};

// The columns come in heads of `Size`, as in core/epilogue.py. A program's `products` and `sides`
// then go on with those of the column's partner, the head's sum, and 1 for the head's second half.
template <class Plain, int Size, bool ReadsPartners, bool SumsHeads>
struct WithHeads : Plain {
  static constexpr int kHead = Size;
  static constexpr bool kReadsPartners = ReadsPartners, kSumsHeads = SumsHeads;
};

// From how many tensors B's tile is filled.
template <class C>
constexpr int kWeights = C::kAlternates ? 1 : C::kProducts;

// In place of the class in block_scales.cuh.
struct NoBlockScales {
  template <class C>
  struct Stage {
    static constexpr int kLoaders = 0;

    struct Ones {
      CUTLASS_DEVICE float operator[](int) const { return 1; }
    };
    CUTLASS_DEVICE Ones factors(int, int) const { return {}; }
  };
};

template <class C>
using StageScales = typename C::Math::Scales::template Stage<C>;

// How the tensor cores multiply elements of `Bytes` bytes.
template <class Atom_, int Bytes, class Scales_ = NoBlockScales>
struct Multiplies {
  using Atom = Atom_;
  using Scales = Scales_;
  // float, or an int32's bits.
  using Sum = cute::remove_cvref_t<decltype(cute::declval<typename Atom::CRegisters&>()[0])>;
  static constexpr int kBytes = Bytes, kAtomK = 32 / Bytes;
};

template <class Math_, gmma::Major MajorA, gmma::Major MajorB, int TileM, int TileN, int TileK,
          int ClusterM, int ClusterN, Schedule Schedule_, int Stages, int StoreBuffers,
          BiasKind Bias>
struct Config : NoExperts, Uncombined, NoHeads {
  using Math = Math_;
  using Sum = typename Math::Sum;
  using Arguments = Params;  // through this, code may name members that only some kernels have

  static constexpr gmma::Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr int kTileM = TileM, kTileN = TileN, kTileK = TileK;
  static constexpr int kClusterM = ClusterM, kClusterN = ClusterN;
  static constexpr int kClusterSize = ClusterM * ClusterN;
  static constexpr bool kPingPong = Schedule_ == Schedule::PingPong, kSwapped = false;
  static constexpr int kStages = Stages, kStoreBuffers = StoreBuffers;
  static constexpr BiasKind kBias = Bias;
  // In a gated pair, each half of B's tile comes from its own weight, and the output is half as
  // wide.
  static constexpr int kProducts = 1, kOutN = TileN;

  static constexpr int kConsumerRows = kPingPong ? TileM : TileM / 2;
  static constexpr int kSlabs = kConsumerRows / 64;  // a wgmma covers a slab of 64 rows
  static constexpr int kSlabRegisters = TileN / 2;
  using Accumulator = Sum[kSlabs][kSlabRegisters];

  static_assert(kConsumerRows % 64 == 0 && TileN % 16 == 0 && TileK * Math::kBytes % 128 == 0);
  static_assert(kClusterSize <= 2, "the multicast mask and the release assume a pair of blocks");
  static_assert(Stages >= 2 && StoreBuffers >= 1);
};

CUTLASS_DEVICE int lane_id() { return threadIdx.x % 32; }

}  // namespace cutlass_tune
