// Adds up a cluster's partial sums, runs a generated program on them, and stores the results.
//
// The tile is cut into quads, which are four neighbours in a row, and those are dealt out to all
// consumer threads of the cluster. Sums are added in the order of the blocks, so they repeat.
//
// All loads are ordinary ones: a non-coherent load may be moved above the dependent-launch wait.
#pragma once

#include "functions.cuh"
#include "scheduler.cuh"
#include "swapped_config.cuh"

namespace cutlass_tune {

template <class... Each>
struct Types {
  static constexpr int kCount = sizeof...(Each);

  // Calls `visit` with a value of each type, and its place.
  template <class Visit>
  CUTLASS_DEVICE static void each(Visit visit) {
    [[maybe_unused]] int place = 0;
    (visit(Each{}, place++), ...);
  }
};

// `Program` has the Types `Inputs` and `Outputs`, and the function `apply`.
template <class C, class Program>
class SwappedEpilogue {
  using Sum = typename C::Sum;
  using Inputs = typename Program::Inputs;
  using Outputs = typename Program::Outputs;
  static constexpr int kPitch = SwappedStorage<C>::kPitch, kAcross = C::kOutN / 4;
  // How many quads a thread has in flight. A small tile has no more to give it.
  static constexpr int kBatch = C::kTileM <= 16 || Inputs::kCount > 3 ? 1 : C::kTileM <= 64 ? 2 : 4;

 public:
  CUTLASS_DEVICE SwappedEpilogue(const SwappedParams& p, Sum* sums, const Tile& tile, int split)
      : p_(p),
        sums_(sums),
        tile_(tile),
        split_(split),
        quads_(min(C::kTileM, p.m - tile.row) * kAcross) {}

  // Before the main loop, so that the end of the kernel does not wait for device memory.
  CUTLASS_DEVICE void prefetch_sides() const {
    if constexpr (Inputs::kCount > 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int quad = first(); quad < quads_; quad += stride()) {
        Inputs::each([&](auto element, int place) {
          asm volatile("prefetch.L2 [%0];" ::"l"(side<decltype(element)>(place, quad)));
        });
      }
    }
  }

  // An accumulator's rows are the output's columns.
  CUTLASS_DEVICE void share(const typename C::Accumulator& acc, int warp) const {
    Sum* corner = sums_ + lane_id() % 4 * 2 * kPitch + warp * 16 + lane_id() / 4;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < C::kSlabRegisters; ++i) {
      corner[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8] = acc[0][i];
    }
  }

  // Once every block of the cluster has shared its sums.
  CUTLASS_DEVICE void store() const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int start = first(); start < quads_; start += kBatch * stride()) {
      int quads[kBatch];
      float sides[kBatch][4][Inputs::kCount + 1];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        quads[i] = start + i * stride() < quads_ ? start + i * stride() : start;
        read_sides(quads[i], sides[i]);
      }

      Sum products[kBatch][4][C::kProducts] = {};
#pragma unroll 4 / kBatch
      for (int rank = 0; rank < split_; ++rank) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBatch; ++i) add_sums(rank, quads[i], products[i]);
      }

      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const bool is_inside = start + i * stride() < quads_ && col(quads[i]) < p_.n;
        if (is_inside) finish(quads[i], products[i], sides[i]);
      }
    }
  }

 private:
  CUTLASS_DEVICE static int first() {
    return cute::block_rank_in_cluster() * C::kConsumers + threadIdx.x;
  }
  CUTLASS_DEVICE int stride() const { return split_ * C::kConsumers; }
  CUTLASS_DEVICE int row(unsigned quad) const { return tile_.row + quad / kAcross; }
  CUTLASS_DEVICE int col(unsigned quad) const { return tile_.col + quad % kAcross * 4; }

  // N is a multiple of 4, so a quad is in or out as a whole. One that is out reads the last.
  template <class Element>
  CUTLASS_DEVICE const Element* side(int place, int quad) const {
    const SideParams& side = p_.sides[place];
    return side.line<Element>(p_.m, tile_.batch, row(quad)) +
           min(col(quad), p_.n - 4) * side.col_stride;
  }

  CUTLASS_DEVICE void read_sides(int quad, float (&sides)[4][Inputs::kCount + 1]) const {
    Inputs::each([&](auto element, int place) {
      const auto* at = side<decltype(element)>(place, quad);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) sides[j][place] = float(at[j * p_.sides[place].col_stride]);
    });
  }

  CUTLASS_DEVICE void add_sums(int rank, unsigned quad, Sum (&products)[4][C::kProducts]) const {
    const Sum* own = sums_ + quad / kAcross * kPitch + quad % kAcross * 4;
    const uint32_t theirs = cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), rank);
    CUTLASS_PRAGMA_UNROLL
    for (int product = 0; product < C::kProducts; ++product) {
      uint32_t bits[4];
      asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                   : "r"(theirs + product * C::kOutN * 4)
                   : "memory");
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) products[j][product] += reinterpret_cast<const Sum&>(bits[j]);
    }
  }

  CUTLASS_DEVICE void finish(int quad, const Sum (&products)[4][C::kProducts],
                             const float (&sides)[4][Inputs::kCount + 1]) const {
    float r[4][Outputs::kCount];
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < 4; ++j) Program::apply(p_, products[j], sides[j], r[j]);
    Outputs::each([&](auto element, int i) {
      using Element = decltype(element);
      const int64_t line = int64_t(tile_.batch) * p_.m + row(quad);
      Element* at = static_cast<Element*>(p_.stores[i].data) + line * p_.stores[i].pitch + col(quad);
      if constexpr (sizeof(Element) == 4) {
        *reinterpret_cast<float4*>(at) = {r[0][i], r[1][i], r[2][i], r[3][i]};
      } else {
        *reinterpret_cast<uint2*>(at) = {Packed<Element>::from({r[0][i], r[1][i]}),
                                         Packed<Element>::from({r[2][i], r[3][i]})};
      }
    });
  }

  const SwappedParams& p_;
  Sum* sums_;
  Tile tile_;
  int split_, quads_;
};

}  // namespace cutlass_tune
