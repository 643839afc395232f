// Adds up the parts of a tile that several blocks have multiplied, through the workspace.
//
// No block waits for another, so it does not matter how many run at once. Each warp leaves its
// sums in a slot and counts itself. The last to arrive adds the parts, always in the same order.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

template <class C>
class PartialSums {
  using Sum = typename C::Sum;
  static constexpr int kQuads = C::kSlabs * C::kSlabRegisters / 4;
  static constexpr int kInFlight = kQuads % 16 == 0 ? 16 : kQuads % 12 == 0 ? 12 : 4;

 public:
  CUTLASS_DEVICE explicit PartialSums(const typename C::Arguments& p) : p_(p) {}

  // Whether this warp came last. `slot(part)` is where a part lies in the workspace.
  template <class Slot>
  CUTLASS_DEVICE bool add_up(unsigned counter_index, unsigned own, unsigned parts, Slot slot,
                             typename C::Accumulator& acc) const {
    auto* counter = static_cast<unsigned long long*>(p_.counters) + counter_index;
    const unsigned long long seen = *static_cast<volatile unsigned long long*>(counter);
    Sum* sums = &acc[0][0];
    write(at(slot(own)), sums);
    if (arrive(counter, seen) != parts - 1) return false;
    if (lane_id() == 0) *counter = 0;

    // The first two parts commute, so either can stay in its registers.
    if (own > 1) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i) sums[i] = Sum(-0.0f);  // changes no sum, nor its sign
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned part = 0; part < parts; ++part) {
      if (part != own || own > 1) add(at(slot(part)), sums);
    }
    return true;
  }

 private:
  // How many came before. The workspace is not cleared, which would take a launch. In its place, a
  // counter in use has a random tag in its upper 56 bits, which its last user removes.
  CUTLASS_DEVICE unsigned arrive(unsigned long long* counter, unsigned long long seen) const {
    const unsigned long long zero = p_.tag << 8;
    unsigned long long before = 0;
    __syncwarp();
    if (lane_id() == 0) {
      if (seen >> 8 != p_.tag) atomicCAS(counter, seen, zero);  // fails if another has done it
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                   : "=l"(before)
                   : "l"(counter)
                   : "memory");
    }
    __syncwarp();
    return __shfl_sync(~0u, unsigned(before - zero), 0);
  }

  CUTLASS_DEVICE uint4* at(unsigned slot) const {
    return static_cast<uint4*>(p_.partial_sums) + size_t(slot) * kQuads * 32 + lane_id();
  }

  CUTLASS_DEVICE static void write(uint4* to, const Sum* sums) {
    const auto* bits = reinterpret_cast<const uint32_t*>(sums);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQuads; ++i, bits += 4) {
      __stcg(to + 32 * i, uint4{bits[0], bits[1], bits[2], bits[3]});
    }
  }

  CUTLASS_DEVICE static void add(const uint4* from, Sum* sums) {
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kQuads; first += kInFlight) {
      uint4 quads[kInFlight];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) quads[i] = __ldcg(from + 32 * (first + i));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4 * kInFlight; ++i) {
        sums[4 * first + i] += reinterpret_cast<const Sum*>(quads)[i];
      }
    }
  }

  const typename C::Arguments& p_;
};

}  // namespace cutlass_tune
