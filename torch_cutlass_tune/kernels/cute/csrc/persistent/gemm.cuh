// A persistent, warp-specialised GEMM for sm_90a over CuTe's TMA and wgmma atoms.
#pragma once

#include "persistent/consumer.cuh"
#include "persistent/producer.cuh"

namespace cutlass_tune {

template <class C, class Scheduler, class MainLoop, class Epilogue>
CUTLASS_DEVICE void gemm(const Params& p) {
  // Blocks start with 168 registers a thread. Larger accumulators take the producer's.
  constexpr int kAccumulators = MainLoop::kRegisters;
  constexpr bool kRebalance = kAccumulators > 96 || Scheduler::kSplitsK;
  constexpr int kProducerRegisters = kAccumulators >= 192 ? 24 : 40;
  constexpr int kConsumerRegisters = kAccumulators >= 192 ? 240 : 232;

  extern __shared__ __align__(1024) char shared_bytes[];
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 64) smem.init_barriers();
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&p.a);
    cute::prefetch_tma_descriptor(&p.b);
    Epilogue::prefetch_maps(p);
  }
  __syncwarp();
  if constexpr (C::kClusterSize > 1) cute::cluster_arrive_relaxed();

  // The scheduler's divisions run while the barriers are set up. The asm keeps them here.
  const Scheduler scheduler(p);
  Work first = scheduler.work(scheduler.first());
  asm volatile("" : "+r"(first.tile.batch), "+r"(first.tile.row), "+r"(first.tile.col));
  if (warp == 3 && cute::elect_one_sync()) prefetch_first_blocks<C>(p, scheduler, first);
  __syncwarp();
  if constexpr (C::kClusterSize > 1) {
    cute::cluster_wait();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    if constexpr (kRebalance) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (threadIdx.x == 0) {
      wait_for_previous_kernel();
      produce(p, smem, scheduler, first);
    }
    if constexpr (StageScales<C>::kLoaders) {
      if (warp > 0) {
        wait_for_previous_kernel();
        produce_scales(p, smem, scheduler, first);
      }
    }
  } else {
    if constexpr (kRebalance) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    wait_for_previous_kernel();
    consume<C, Scheduler, MainLoop, Epilogue>(p, smem, warp - 4);
  }
}

}  // namespace cutlass_tune
