// Adds up the parts of a tile that several blocks have multiplied, through the workspace.
//
// Each warp leaves its sums in a slot and counts itself, and the last to arrive adds all parts, in
// their order. One warp may instead wait a few microseconds for the others, which spreads the
// adding over the blocks. If they do not come, it counts itself too. So any number of blocks may
// run.
#pragma once

#include "common/counter.cuh"

namespace cutlass_tune {

template <class C>
class PartialSums {
  using Sum = typename C::Sum;
  using Accumulator = typename C::Accumulator;
  // Of the sums' own type. If they pass through integers, the compiler copies them in the main
  // loop, which stalls the MMAs and can read a sum that is still being written.
  using Quad = cute::conditional_t<cute::is_same_v<Sum, float>, float4, uint4>;
  static constexpr int kQuads = C::kSlabs * C::kSlabRegisters / 4;
  // Each batch of loads costs L2's latency once, so it is as large as the registers allow.
  static constexpr int kInFlight = kQuads <= 24 ? kQuads : kQuads / 2;
  static_assert(kQuads % kInFlight == 0);

 public:
  CUTLASS_DEVICE PartialSums(const typename C::Arguments& p, unsigned counter, unsigned parts)
      : slots_(static_cast<Quad*>(p.partial_sums) + lane_id()),
        counter_(p.counters, counter, p.tag),
        parts_(parts) {}

  // Whether this warp came last, and so has the whole sums. It first looks up to `polls` times for
  // the others. `slot(part)` is where a part lies in the workspace.
  template <class Slot>
  CUTLASS_DEVICE bool add_up(unsigned own, int polls, Slot slot, Accumulator& acc) const {
    // The first two parts may change places, so either can stay in its registers.
    const bool stays = own < 2;
    if (!(stays && counter_.reaches(parts_ - 1, polls))) {
      const Counter::Count seen = counter_.peek();
      write(slot(own), acc);
      const bool have_come = counter_.reaches(parts_ - 1, stays ? 0 : polls);
      if (!have_come && counter_.arrive<true>(seen) != parts_ - 1) return false;
    }
    counter_.retire();
    if (!stays) read(slot(0), acc);
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned part = 1; part < parts_; ++part) add(slot(part == 1 && own == 1 ? 0 : part), acc);
    return true;
  }

 private:
  CUTLASS_DEVICE Quad* quad(unsigned slot, int index) const {
    return slots_ + (size_t(slot) * kQuads + index) * 32;
  }

  CUTLASS_DEVICE static Sum* sums_of(Accumulator& acc, int quad) {
    return &acc[4 * quad / C::kSlabRegisters][4 * quad % C::kSlabRegisters];
  }

  CUTLASS_DEVICE void write(unsigned slot, Accumulator& acc) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const Sum* sums = sums_of(acc, i);
      __stcg(quad(slot, i), Quad{sums[0], sums[1], sums[2], sums[3]});
    }
  }

  CUTLASS_DEVICE void read(unsigned slot, Accumulator& acc) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const Quad part = __ldcg(quad(slot, i));
      Sum* sums = sums_of(acc, i);
      sums[0] = part.x, sums[1] = part.y, sums[2] = part.z, sums[3] = part.w;
    }
  }

  CUTLASS_DEVICE void add(unsigned slot, Accumulator& acc) const {
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kQuads; first += kInFlight) {
      Quad part[kInFlight];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) part[i] = __ldcg(quad(slot, first + i));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Sum* sums = sums_of(acc, first + i);
        sums[0] += part[i].x, sums[1] += part[i].y, sums[2] += part[i].z, sums[3] += part[i].w;
      }
    }
  }

  Quad* slots_;
  Counter counter_;
  unsigned parts_;
};

}  // namespace cutlass_tune
