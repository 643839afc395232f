// Where a side input of an epilogue lies.
#pragma once

#include "common/work.cuh"

namespace cutlass_tune {

// The start of the row with this `row_number`.
template <class Element>
CUTLASS_DEVICE const Element* line_of(const SideParams& side, uint32_t number) {
  const uint32_t outer = number / uint32_t(side.period);
  return static_cast<const Element*>(side.data) + outer * side.outer_stride +
         (number - outer * uint32_t(side.period)) * side.row_stride;
}

// The row of a table that is looked up for it.
template <class C>
CUTLASS_DEVICE int looked_up(const typename C::Arguments& p, uint32_t number) {
  return static_cast<const int*>(p.lookup)[number];
}

}  // namespace cutlass_tune
