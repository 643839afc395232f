// Where a side input of an epilogue lies.
#pragma once

#include "common/config.cuh"

namespace cutlass_tune {

// As Input in epilogue.py. Packed by arguments.py: keep the two in step.
struct SideParams {
  const void* data;
  int64_t outer_stride, row_stride, col_stride, period;

  template <class Element>
  CUTLASS_DEVICE const Element* line(int m, int batch, int row) const {
    // A row below the matrix reads the last one instead, and is never stored.
    const uint32_t number = uint32_t(batch) * m + min(row, m - 1);
    const uint32_t outer = number / uint32_t(period);
    return static_cast<const Element*>(data) + outer * outer_stride +
           (number - outer * uint32_t(period)) * row_stride;
  }
};

}  // namespace cutlass_tune
