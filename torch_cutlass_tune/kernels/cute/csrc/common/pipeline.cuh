// Shared memory, and the ring of stages through which the producer feeds the consumers.
#pragma once

#include "common/operand.cuh"

namespace cutlass_tune {

constexpr int kStoreBufferBytes = 16 * 64 * 2;  // a warp's 16 rows by 64 columns of 16 bits
constexpr int kMaxSlots = 8;  // into which a fused epilogue divides a warp's buffers

constexpr int kMaxExperts = 512;

template <int Stages>
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  CUTLASS_DEVICE void next() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  CUTLASS_DEVICE void skip(unsigned count) {
    count += stage;
    stage = count % Stages;
    phase ^= count / Stages & 1;
  }
};

// The generated source asserts that it fits the launch's shared memory.
template <class C>
struct SharedStorage {
  using Left = TileA<C>;
  using Right = TileB<C>;

  char a[C::kStages][Left::kBytes];
  char b[C::kStages][Right::kBytes];
  char store[kConsumerWarps][C::kStoreBuffers][kStoreBufferBytes];
  cutlass::arch::ClusterTransactionBarrier full[C::kStages];  // the stage's bytes have landed
  cutlass::arch::ClusterBarrier empty[C::kStages];  // every reader in the cluster is done with it
  cutlass::arch::ClusterBarrier turn[2];            // ping-pong: the tensor cores are yours
  cutlass::arch::ClusterTransactionBarrier landed[kConsumerWarps][kMaxSlots];  // see fused.cuh
  StageScales<C> scales[C::kStages];
  unsigned rows_before[C::kRouting == Routing::Rows ? kMaxExperts + 2 : 1];  // see experts/

  CUTLASS_DEVICE void init_barriers() {
    constexpr int kReaders = (C::kPingPong ? kConsumerWarps / 2 : kConsumerWarps) * C::kClusterSize;
    for (int stage = 0; stage < C::kStages; ++stage) {
      full[stage].init(1 + StageScales<C>::kLoaders + C::kGathers * 128);
      empty[stage].init(kReaders);
    }
    turn[0].init(kConsumerWarps / 2);
    turn[1].init(kConsumerWarps / 2);
    cutlass::arch::fence_barrier_init();
  }

  // Called by a whole warp. Both producers of a cluster write this stage, so both are told.
  CUTLASS_DEVICE void release(int stage) {
    if constexpr (C::kClusterSize > 1) {
      empty[stage].arrive(lane_id(), lane_id() < C::kClusterSize);
    } else if (lane_id() == 0) {
      empty[stage].arrive();
    }
  }
};

template <class Storage>
CUTLASS_DEVICE Storage& shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

// Once this thread's cp.async copies have landed.
CUTLASS_DEVICE void arrive_after_copies(const void* barrier) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(barrier);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
}
CUTLASS_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Programmatic dependent launch. Every thread waits before it touches global memory that may
// change.
CUTLASS_DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
CUTLASS_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace cutlass_tune
