// Where a side input or an output of an epilogue lies.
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

// A side input's own column. Unless `Width` is 0, it has only so many, which repeat.
template <int Width>
CUTLASS_DEVICE int column_of(int col) {
  return Width ? col & (Width - 1) : col;
}

// Where the first of the copies of an output's column goes.
template <class C>
CUTLASS_DEVICE int first_copy(const typename C::Arguments& p, int col) {
  return (col & -C::kHead) * p.copies + (col & (C::kHead - 1));
}

// The row of a table that is looked up for the row with this `row_number`.
template <class C>
CUTLASS_DEVICE int looked_up(const typename C::Arguments& p, uint32_t number) {
  return static_cast<const int*>(p.lookup)[number];
}

}  // namespace cutlass_tune
