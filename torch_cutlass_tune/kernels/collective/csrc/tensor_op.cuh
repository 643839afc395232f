// CUTLASS's tensor-op GEMMs for Ampere and Ada. Later GPUs run them on operands that TMA refuses.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cutlass/cutlass.h"
#include "cutlass/epilogue/threadblock/default_epilogue_tensor_op.h"
#include "cutlass/gemm/kernel/gemm_universal.h"
#include "cutlass/gemm/threadblock/default_mma.h"
#include "cutlass/gemm/threadblock/threadblock_swizzle.h"
#include "interface.cuh"

namespace cutlass_tune {

// A Matrix has contiguous rows, whose stride is 0 for a linear layer's bias.
enum class Bias { None, Matrix, Any };

template <class Element, class LayoutA, class LayoutB, int tile_m, int tile_n, int tile_k,
          int warp_m, int warp_n, int stages, int align_a, int align_b, int align_out, Bias bias>
struct TensorOpGemm {
  using RowMajor = cutlass::layout::RowMajor;
  using LayoutOut =
      std::conditional_t<bias == Bias::Any, cutlass::layout::AffineRankN<2>, RowMajor>;
  using Scale = cutlass::epilogue::thread::ScaleType;
  using Output =
      cutlass::epilogue::thread::LinearCombination<Element, align_out, float, float,
                                                   bias == Bias::None ? Scale::OnlyAlphaScaling
                                                                      : Scale::Default>;
  using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
  using Tile = cutlass::gemm::GemmShape<tile_m, tile_n, tile_k>;
  // Two stages load through registers, and so take any alignment. More stages use cp.async.
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      Element, LayoutA, align_a, Element, LayoutB, align_b, float, RowMajor,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, Tile,
      cutlass::gemm::GemmShape<warp_m, warp_n, tile_k>, cutlass::gemm::GemmShape<16, 8, 16>, stages,
      cutlass::arch::OpMultiplyAdd>::ThreadblockMma;
  using Warp = typename Mma::Operator;
  using Epilogue = typename std::conditional_t<
      bias == Bias::Any,
      cutlass::epilogue::threadblock::DefaultEpilogueTensorOpAffineRankN<2, Tile, Warp, 1, Output,
                                                                         align_out>,
      cutlass::epilogue::threadblock::DefaultEpilogueTensorOp<Tile, Warp, 1, Output,
                                                              align_out>>::Epilogue;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Mma, Epilogue, Swizzle>;
  using Params = typename Kernel::Params;
  using SharedStorage = typename Kernel::SharedStorage;

  static constexpr int kThreads = Kernel::kThreadCount;

  static CUTLASS_DEVICE void run(const Params& params, char* shared) {
    Kernel::invoke(params, *reinterpret_cast<SharedStorage*>(shared));
  }

  static Params params(const Call& call) {
    const Strides &a = call.a_strides, &b = call.b_strides;
    Params params(
        typename Kernel::Arguments(
            cutlass::gemm::GemmUniversalMode::kBatched, {call.m, call.n, call.k}, call.batch,
            {call.alpha, call.beta}, call.a, call.b, call.bias, call.out, a.batch, b.batch,
            call.bias_strides.batch, call.out_strides.batch, stride_of<LayoutA>(a),
            stride_of<LayoutB>(b), stride_of<LayoutOut>(call.bias_strides),
            stride_of<LayoutOut>(call.out_strides)),
        call.sms, 1);
    // The template argument only bounds the swizzle: the kernel reads it from here.
    params.swizzle_log_tile = std::min(params.swizzle_log_tile, __builtin_ctz(call.swizzle));
    return params;
  }

  static Plan plan(const Call& call) {
    const Params planned = params(call);
    const auto tiles = planned.grid_tiled_shape;
    const int band = 1 << planned.swizzle_log_tile;
    const dim3 grid(tiles.m() * band, (tiles.n() + band - 1) / band, tiles.k());
    return {grid, dim3(), kThreads, sizeof(SharedStorage), sizeof(Params), 0};
  }

  static cudaError_t clear_workspace(const Call&, cudaStream_t) { return cudaSuccess; }

 private:
  template <class Layout>
  static typename Layout::Stride stride_of(const Strides& strides) {
    if constexpr (Layout::kStrideRank == 2) {
      return cutlass::make_Coord(strides.row, strides.column);
    } else {
      return cutlass::make_Coord(std::is_same_v<Layout, RowMajor> ? strides.row : strides.column);
    }
  }
};

}  // namespace cutlass_tune
