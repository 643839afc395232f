// Adds up the parts of a tile that several blocks have multiplied, through the workspace.
//
// Each warp leaves its sums in a slot and counts itself, and the last to arrive adds all parts, in
// their order. One warp may instead wait a few microseconds for the others, which spares it the
// write. If they do not come, it goes on as they do. So it does not matter how many blocks run.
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
  static constexpr int kInFlight = kQuads <= 16 ? kQuads : kQuads <= 24 ? kQuads / 2 : kQuads / 4;
  static_assert(C::kSlabRegisters % (4 * kInFlight) == 0, "a run of quads lies in one slab");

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
    Count seen;
    bool is_last = false;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < polls && !is_last; ++i) {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter_) : "memory");
      is_last = __all_sync(~0u, seen == zero_ + parts_ - 1);
    }
    if (!is_last) {
      seen = *static_cast<volatile Count*>(counter_);
      write(slot(own), acc);
      if (arrive(seen) != parts_ - 1) return false;
    }
    if (lane_id() == 0) *counter_ = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kQuads; first += kInFlight) add(first, own, slot, acc);
    return true;
  }

 private:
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

  CUTLASS_DEVICE static Sum& sum(Accumulator& acc, int index) {
    return acc[index / C::kSlabRegisters][index % C::kSlabRegisters];
  }

  CUTLASS_DEVICE void write(unsigned slot, Accumulator& acc) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const Sum* sums = &sum(acc, 4 * i);
      __stcg(quad(slot, i), Quad{sums[0], sums[1], sums[2], sums[3]});
    }
  }

  // Completes `kInFlight` quads of sums, from the `first` on.
  template <class Slot>
  CUTLASS_DEVICE void add(int first, unsigned own, Slot slot, Accumulator& acc) const {
    Sum before[4 * kInFlight] = {};
    Sum* sums = &sum(acc, 4 * first);
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned part = 0; part < own; ++part) add_to(before, quad(slot(part), first));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kInFlight; ++i) sums[i] += before[i];
    CUTLASS_PRAGMA_NO_UNROLL
    for (unsigned part = own + 1; part < parts_; ++part) add_to(sums, quad(slot(part), first));
  }

  CUTLASS_DEVICE static void add_to(Sum* sums, const Quad* from) {
    Quad quads[kInFlight];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kInFlight; ++i) quads[i] = __ldcg(from + 32 * i);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Sum terms[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4; ++j) sums[4 * i + j] += terms[j];
    }
  }

  Quad* slots_;
  Count* counter_;
  Count zero_;
  unsigned parts_;
};

}  // namespace cutlass_tune
