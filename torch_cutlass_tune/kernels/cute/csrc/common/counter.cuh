// Counts the warps that have left something in the workspace, so that the last can go on with it.
//
// The workspace is not cleared, which would take a launch. In its place, a counter in use has a
// random tag in its upper 52 bits, which its last user removes.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// Each method is called by a whole warp.
class Counter {
 public:
  using Count = unsigned long long;

  CUTLASS_DEVICE Counter(void* counters, size_t place, Count tag)
      : at_(static_cast<Count*>(counters) + place), zero_(tag << kCountBits) {}

  // For `arrive`. It may be called long before, which hides its latency.
  CUTLASS_DEVICE Count peek() const { return *static_cast<volatile Count*>(at_); }

  // How many came before. If it `Orders`, this warp can then read what they wrote.
  template <bool Orders>
  CUTLASS_DEVICE unsigned arrive(Count seen) const {
    Count before = 0;
    __syncwarp();
    if (lane_id() == 0) {
      if ((seen ^ zero_) >> kCountBits) atomicCAS(at_, seen, zero_);  // fails if another has
      if constexpr (Orders) {
        asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
                     : "=l"(before)
                     : "l"(at_)
                     : "memory");
      } else {
        before = atomicAdd(at_, 1);
      }
    }
    __syncwarp();
    return __shfl_sync(~0u, unsigned(before - zero_), 0);
  }

  // Looks up to `polls` times for so many to have come.
  CUTLASS_DEVICE bool reaches(unsigned count, int polls) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < polls; ++i) {
      Count seen;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(at_) : "memory");
      if (__all_sync(~0u, seen == zero_ + count)) return true;
    }
    return false;
  }

  CUTLASS_DEVICE void retire() const {
    if (lane_id() == 0) *at_ = 0;
  }

 private:
  static constexpr int kCountBits = 12;  // as in counters.py

  Count* at_;
  Count zero_;
};

}  // namespace cutlass_tune
