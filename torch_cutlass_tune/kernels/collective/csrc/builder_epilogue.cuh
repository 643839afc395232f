// The epilogues of the CollectiveBuilder kernels: one for each way of reading the bias.
#pragma once

#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "interface.cuh"

namespace cutlass_tune {

namespace epilogue = cutlass::epilogue;
namespace fusion = cutlass::epilogue::fusion;

// In the kernel's own frame, so a linear layer's bias is a Column where operands are swapped.
enum class Bias { None, Row, Column, Matrix, Any };

template <class Mode>
void set_unless_static(Mode&& mode, int64_t value) {
  if constexpr (!cute::is_static_v<cute::remove_cvref_t<Mode>>) mode = value;
}

// CUTLASS's own helper for this assumes packed matrices, and overflows 32 bits.
template <class Stride>
Stride stride_of(int64_t first, int64_t second, int64_t batch) {
  Stride stride{};
  set_unless_static(cute::get<0>(stride), first);
  set_unless_static(cute::get<1>(stride), second);
  set_unless_static(cute::get<2>(stride), batch);
  return stride;
}

template <class Stride>
Stride stride_of(const Strides& strides) {
  return stride_of<Stride>(strides.row, strides.column, strides.batch);
}

template <class C, class ElementC, class Fusion>
using TmaEpilogue = typename epilogue::collective::CollectiveBuilder<
    typename C::Arch, cutlass::arch::OpClassTensorOp, typename C::Tile, typename C::Cluster,
    epilogue::collective::EpilogueTileAuto, float, float, ElementC, typename C::LayoutOut, 8,
    typename C::Element, typename C::LayoutOut, 8, typename C::EpilogueSchedule,
    Fusion>::CollectiveOp;

// Row and Column: a vector that is broadcast, never a source matrix of stride 0.
template <class C, Bias bias>
struct Epilogue {
  using Element = typename C::Element;
  using Stride =
      cute::Stride<cute::Int<bias == Bias::Column>, cute::Int<bias == Bias::Row>, int64_t>;
  using Vector = cute::conditional_t<
      bias == Bias::Row,
      fusion::Sm90RowBroadcast<0, typename C::BlockTile, Element, Element, Stride, 1, false>,
      fusion::Sm90ColBroadcast<0, typename C::BlockTile, Element, Element, Stride, 1, false>>;

  static constexpr auto kRounding = cutlass::FloatRoundStyle::round_to_nearest;
  using Scalar = fusion::Sm90ScalarBroadcast<float>;
  using Product = fusion::Sm90EVT<fusion::Sm90Compute<cutlass::multiplies, float, float, kRounding>,
                                  Scalar, fusion::Sm90AccFetch>;
  using Sum = fusion::Sm90EVT<
      fusion::Sm90Compute<cutlass::homogeneous_multiply_add, Element, float, kRounding>, Scalar,
      Vector, Product>;
  using Collective = TmaEpilogue<C, void, Sum>;

  static void set(typename Collective::Arguments& arguments, const Call& call) {
    const auto* vector = static_cast<const Element*>(call.bias);
    arguments.thread = {{{call.beta}},
                        {vector, Element(0), stride_of<Stride>(call.bias_strides)},
                        {{{call.alpha}}, {}, {}},
                        {}};
  }
};

template <class C>
struct Epilogue<C, Bias::None> {
  using Collective = TmaEpilogue<C, void, fusion::ScaledAcc<typename C::Element, float>>;

  static void set(typename Collective::Arguments& arguments, const Call& call) {
    arguments.thread.alpha = call.alpha;
  }
};

// An epilogue that reads the bias as CUTLASS's source matrix, and not at all if beta is 0.
template <class Collective_>
struct SourceEpilogue {
  using Collective = Collective_;

  static void set(typename Collective::Arguments& arguments, const Call& call) {
    arguments.thread.alpha = call.alpha;
    arguments.thread.beta = call.beta;
    arguments.ptr_C = static_cast<const typename Collective::ElementC*>(call.bias);
    arguments.dC = stride_of<typename Collective::StrideC>(call.bias_strides);
  }
};

template <class C>
struct Epilogue<C, Bias::Matrix>
    : SourceEpilogue<TmaEpilogue<C, typename C::Element,
                                 fusion::LinearCombination<typename C::Element, float>>> {};

// Reads and writes single elements, so the bias may have any strides and the output any width.
template <class C>
struct Epilogue<C, Bias::Any>
    : SourceEpilogue<epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
          epilogue::collective::DefaultEpilogue<
              typename C::Element, cute::Stride<int64_t, int64_t, int64_t>,
              cutlass::detail::TagToStrideC_t<typename C::LayoutOut>,
              epilogue::thread::LinearCombination<typename C::Element, 1, float, float>,
              cutlass::gemm::EpilogueDefault>>> {};

}  // namespace cutlass_tune
