// Adds up the parts of a tile that several blocks have multiplied, through the workspace.
//
// Each warp leaves its sums in a slot and counts itself, and the last to arrive adds all parts, in
// their order. One warp may instead wait a few microseconds for the others, which spreads the
// adding over the blocks. If they do not come, it counts itself too. So any number of blocks may
// run.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

template <class C>
class PartialSums {
  using Sum = typename C::Sum;
  using Accumulator = typename C::Accumulator;
  // Of the sums' own type. If they pass through integers, the compiler copies them in the main
  // loop, which stalls the MMAs and can read a sum that is still being written.
  using Quad = cute::conditional_t<cute::is_same_v<Sum, float>, float4, uint4>;
  using Count = unsigned long long;
  static constexpr int kQuads = C::kSlabs * C::kSlabRegisters / 4;
  // Each batch of loads costs L2's latency once, so it is as large as the registers allow.
  static constexpr int kInFlight = kQuads <= 24 ? kQuads : kQuads / 2;
  static_assert(kQuads % kInFlight == 0);

 public:
  CUTLASS_DEVICE PartialSums(const typename C::Arguments& p, unsigned counter, unsigned parts)
      : slots_(static_cast<Quad*>(p.partial_sums) + lane_id()),
        counter_(static_cast<Count*>(p.counters) + counter),
        zero_(p.tag << 8),
        parts_(parts) {}

  // Whether this warp came last, and so has the whole sums. It first looks up to `polls` times for
  // the others. `slot(part)` is where a part lies in the workspace.
  template <class Slot>
  CUTLASS_DEVICE bool add_up(unsigned own, int polls, Slot slot, Accumulator& acc) const {
    // The first two parts may change places, so either can stay in its registers.
    const bool stays = own < 2;
    if (!(stays && others_arrive(polls))) {
      const Count seen = *static_cast<volatile Count*>(counter_);
      write(slot(own), acc);
      if (!others_arrive(stays ? 0 : polls) && arrive(seen) != parts_ - 1) return false;
    }
    if (lane_id() == 0) *counter_ = 0;
    if (!stays) read(slot(0), acc);
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned part = 1; part < parts_; ++part) add(slot(part == 1 && own == 1 ? 0 : part), acc);
    return true;
  }

 private:
  CUTLASS_DEVICE bool others_arrive(int polls) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < polls; ++i) {
      Count seen;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter_) : "memory");
      if (__all_sync(~0u, seen == zero_ + parts_ - 1)) return true;
    }
    return false;
  }

  // How many came before. The workspace is not cleared, which would take a launch. In its place, a
  // counter in use has a random tag in its upper 56 bits, which its last user removes.
  CUTLASS_DEVICE unsigned arrive(Count seen) const {
    Count before = 0;
    __syncwarp();
    if (lane_id() == 0) {
      if ((seen ^ zero_) >> 8) atomicCAS(counter_, seen, zero_);  // fails if another has done it
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                   : "=l"(before)
                   : "l"(counter_)
                   : "memory");
    }
    __syncwarp();
    return __shfl_sync(~0u, unsigned(before - zero_), 0);
  }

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
  Count* counter_;
  Count zero_;
  unsigned parts_;
};

}  // namespace cutlass_tune
