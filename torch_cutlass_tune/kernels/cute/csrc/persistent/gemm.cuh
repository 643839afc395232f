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
  constexpr int kProducerRegisters = (kAccumulators >= 192 ? 24 : 40) + 16 * C::kGathers;
  constexpr int kConsumerRegisters = 252 - kProducerRegisters / 2;
  constexpr bool kIsGrouped = C::kRouting != Routing::None;

  auto& smem = shared<SharedStorage<C>>();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 64) smem.init_barriers();
  if (threadIdx.x == 32) {
    if constexpr (!C::kGathers) cute::prefetch_tma_descriptor(&p.a);
    cute::prefetch_tma_descriptor(&p.b);
    prefetch_term_maps<C>(p);
    Epilogue::prefetch_maps(p);
  }
  __syncwarp();
  if constexpr (C::kClusterSize > 1) cute::cluster_arrive_relaxed();

  const Scheduler scheduler(p);
  Work first;
  if constexpr (kIsGrouped) {
    wait_for_previous_kernel();
    if (warp == 3) Scheduler::prepare(p);
    if constexpr (C::kClusterSize > 1) __syncthreads();
  } else {
    // The scheduler's divisions run while the barriers are set up. The asm keeps them here.
    first = scheduler.work(scheduler.first());
    asm volatile("" : "+r"(first.tile.batch), "+r"(first.tile.row), "+r"(first.tile.col));
    if (warp == 3 && cute::elect_one_sync()) prefetch_first_blocks<C>(p, scheduler, first);
  }
  __syncwarp();
  if constexpr (C::kClusterSize > 1) {
    cute::cluster_wait();
  } else {
    __syncthreads();
  }

  if constexpr (kIsGrouped) {  // other grids are never so large that a block has no work
    if (!scheduler.has(scheduler.first())) return;
    first = scheduler.work(scheduler.first());
  }

  if (warp < 4) {
    if constexpr (kRebalance) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (C::kGathers || threadIdx.x == 0) {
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
