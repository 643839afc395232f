// CUTLASS's CollectiveBuilder GEMMs, for Hopper and Blackwell.
#pragma once

#include "builder_epilogue.cuh"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

namespace cutlass_tune {

// `blocks_per_mma` is 2 where a pair of Blackwell's SMs shares one tile.
template <class Arch_, class Element_, class LayoutA, class LayoutB, class LayoutOut_, int tile_m,
          int tile_n, int tile_k, int cluster_m, int cluster_n, int blocks_per_mma,
          class KernelSchedule, class EpilogueSchedule_, class Scheduler, Bias bias>
struct BuilderGemm {
  struct Config {
    using Arch = Arch_;
    using Element = Element_;
    using LayoutOut = LayoutOut_;
    using EpilogueSchedule = EpilogueSchedule_;
    using BlockTile = cute::Shape<cute::Int<tile_m>, cute::Int<tile_n>, cute::Int<tile_k>>;
    using Tile =
        cute::Shape<cute::Int<tile_m * blocks_per_mma>, cute::Int<tile_n>, cute::Int<tile_k>>;
    using Cluster = cute::Shape<cute::Int<cluster_m>, cute::Int<cluster_n>, cute::_1>;
  };
  using Element = Element_;
  using Store = Epilogue<Config, bias>;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(
      sizeof(typename Store::Collective::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch_, cutlass::arch::OpClassTensorOp, Element, LayoutA, 8, Element, LayoutB, 8, float,
      typename Config::Tile, typename Config::Cluster, Stages, KernelSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                      typename Store::Collective, Scheduler>;
  using Params = typename Kernel::Params;

  static constexpr int kThreads = Kernel::MaxThreadsPerBlock;
  static_assert(Kernel::SharedStorageSize <= 227 * 1024);

  static CUTLASS_DEVICE void run(const Params& params, char* shared) { Kernel{}(params, shared); }

  static Params params(const Call& call) {
    return Kernel::to_underlying_arguments(arguments(call), call.workspace);
  }

  static Plan plan(const Call& call) {
    return {Kernel::get_grid_shape(params(call)),
            dim3(cluster_m, cluster_n),
            kThreads,
            Kernel::SharedStorageSize,
            sizeof(Params),
            int64_t(Kernel::get_workspace_size(arguments(call)))};
  }

  static cudaError_t clear_workspace(const Call& call, cudaStream_t stream) {
    auto status = Kernel::initialize_workspace(arguments(call), call.workspace, stream);
    return status == cutlass::Status::kSuccess ? cudaSuccess : cudaErrorUnknown;
  }

 private:
  static typename Kernel::Arguments arguments(const Call& call) {
    typename Kernel::Arguments all{};
    all.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    all.problem_shape = {call.m, call.n, call.k, call.batch};
    all.hw_info.sm_count = call.sms;

    const Strides& b = call.b_strides;  // which CUTLASS indexes as N x K
    all.mainloop.ptr_A = static_cast<const Element*>(call.a);
    all.mainloop.ptr_B = static_cast<const Element*>(call.b);
    all.mainloop.dA = stride_of<typename Kernel::StrideA>(call.a_strides);
    all.mainloop.dB = stride_of<typename Kernel::StrideB>(b.column, b.row, b.batch);

    Store::set(all.epilogue, call);
    all.epilogue.ptr_D = static_cast<Element*>(call.out);
    all.epilogue.dD = stride_of<typename Kernel::StrideD>(call.out_strides);

    using Raster = decltype(all.scheduler.raster_order);
    all.scheduler.max_swizzle_size = call.swizzle;
    all.scheduler.raster_order = call.along_n ? Raster::AlongN : Raster::AlongM;
    if constexpr (cute::is_same_v<Scheduler, cutlass::gemm::StreamKScheduler>) {
      // Partial sums are added in a fixed order, which is CUTLASS's default.
      using Mode = decltype(all.scheduler.decomposition_mode);
      all.scheduler.splits = call.split;
      all.scheduler.decomposition_mode = call.split > 1 ? Mode::SplitK : Mode::StreamK;
    }
    return all;
  }
};

}  // namespace cutlass_tune
