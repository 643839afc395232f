// Where a side input of an epilogue lies.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// The start of one row. A row below the matrix reads the last one instead, and is never stored.
template <class Element>
CUTLASS_DEVICE const Element* line_of(const SideParams& side, int m, int batch, int row) {
  const uint32_t number = uint32_t(batch) * m + min(row, m - 1);
  const uint32_t outer = number / uint32_t(side.period);
  return static_cast<const Element*>(side.data) + outer * side.outer_stride +
         (number - outer * uint32_t(side.period)) * side.row_stride;
}

}  // namespace cutlass_tune
