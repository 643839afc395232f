// The side inputs of a fused epilogue, read in the layout of the accumulator.
//
// A reader is made before a tile's main loop. `quad` gives this lane's four values in one run of 8
// columns, which starts `col` columns into the tile and is the `group`-th of its piece.
//
// All loads are ordinary ones: a non-coherent load may be moved above the dependent-launch wait.
#pragma once

#include "common/work.cuh"
#include "epilogue/side_params.cuh"
#include "epilogue/staging.cuh"

namespace cutlass_tune {

// What readers that do not go through shared memory have in common.
template <int Index>
struct Unstaged {
  static constexpr int kIndex = Index, kBytes = 0;
  template <class... Any>
  CUTLASS_DEVICE static void request(const Any&...) {}
  template <class... Any>
  CUTLASS_DEVICE static void prefetch(const Any&...) {}
  CUTLASS_DEVICE void fetch(const char*) {}
};

// One row for all rows of a batch, or of an expert. The warp holds it, and hands it out by shuffle.
template <class C, int Index, class Element>
class RowSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE RowSide(const typename C::Arguments& p, const Tile& origin)
      : RowSide(p, origin,
                (C::kRouting == Routing::Rows ? origin.expert : origin.batch) *
                    p.sides[Index].outer_stride) {}

  CUTLASS_DEVICE RowSide(const typename C::Arguments& p, const Tile& origin, int64_t start) {
    const SideParams& side = p.sides[Index];
    const auto* row = static_cast<const Element*>(side.data) + start;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      held_[i] = row[min(origin.col + 32 * i + lane_id(), p.n - 1) * side.col_stride];
    }
  }

  CUTLASS_DEVICE float4 quad(int, int col, int) const {
    const float mine = float(held_[col / 32]);
    const int lane = col % 32 + lane_id() % 4 * 2;
    const float x = __shfl_sync(~0u, mine, lane), y = __shfl_sync(~0u, mine, lane + 1);
    return {x, y, x, y};
  }

 private:
  static constexpr int kRegisters = (C::kOutN + 31) / 32;
  Element held_[kRegisters];
};

// One value for a whole row, which includes a scalar.
template <class C, int Index, class Element>
class ColumnSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE ColumnSide(const typename C::Arguments& p, const Tile& origin) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * C::kSlabs; ++i) {
      const int row = origin.row + i / 2 * 64 + i % 2 * 8 + lane_id() / 4;
      held_[i] = *line_of<Element>(p.sides[Index], row_number<C>(p, origin.batch, row));
    }
  }

  CUTLASS_DEVICE float4 quad(int slab, int, int) const {
    const float upper = float(held_[2 * slab]), lower = float(held_[2 * slab + 1]);
    return {upper, upper, lower, lower};
  }

 private:
  Element held_[2 * C::kSlabs];
};

// Any layout, element by element.
template <class C, int Index, class Element, bool IsTable = false>
class StridedSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE StridedSide(const typename C::Arguments& p, const Tile& origin)
      : p_(p), origin_(origin) {}

  CUTLASS_DEVICE float4 quad(int slab, int col, int) const {
    const SideParams& side = p_.sides[Index];
    const int row = origin_.row + slab * 64 + lane_id() / 4;
    const Element *upper = line(row), *lower = line(row + 8);
    const int64_t x = min(origin_.col + col + lane_id() % 4 * 2, p_.n - 2) * side.col_stride;
    const int64_t y = x + side.col_stride;
    return {float(upper[x]), float(upper[y]), float(lower[x]), float(lower[y])};
  }

 private:
  CUTLASS_DEVICE const Element* line(int row) const {
    const SideParams& side = p_.sides[Index];
    const uint32_t number = row_number<C>(p_, origin_.batch, row);
    if constexpr (IsTable) {
      return static_cast<const Element*>(side.data) + looked_up<C>(p_, number) * side.row_stride;
    } else {
      return line_of<Element>(side, number);
    }
  }

  const typename C::Arguments& p_;
  Tile origin_;
};

// A table, in which each row looks up a row. For an expert's bias, all of a warp find the same one.
template <class C, int Index, class Element>
class LookupSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE LookupSide(const typename C::Arguments& p, const Tile& origin)
      : first_(p, origin, found(p, origin, 0) * p.sides[Index].row_stride), each_(p, origin) {
    bool is_same = true;
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      is_same &= found(p, origin, slab * 64 + lane_id() % 16) == found(p, origin, 0);
    }
    is_same_ = __all_sync(~0u, is_same);
  }

  CUTLASS_DEVICE float4 quad(int slab, int col, int group) const {
    return is_same_ ? first_.quad(slab, col, group) : each_.quad(slab, col, group);
  }

 private:
  CUTLASS_DEVICE static int found(const typename C::Arguments& p, const Tile& origin, int row) {
    return looked_up<C>(p, row_number<C>(p, origin.batch, origin.row + row));
  }

  RowSide<C, Index, Element> first_;
  StridedSide<C, Index, Element, true> each_;
  bool is_same_;
};

// A matrix that TMA brings, piece by piece, to `Offset` bytes into a slot. Its tensor map is `Map`.
template <class C, int Index, class Element, int Map, int Offset>
class StagedSide {
  using Piece = Staged<Element, C::kPieceCols>;

 public:
  static constexpr int kIndex = Index, kBytes = Piece::kBytes;

  CUTLASS_DEVICE StagedSide(const typename C::Arguments&, const Tile&) {}

  CUTLASS_DEVICE static void request(const typename C::Arguments& p, const Tile& at, char* slot,
                                     uint64_t* barrier) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    cute::SM90_TMA_LOAD_3D::copy(&p.maps[Map], barrier, kHint, slot + Offset, at.col, at.row,
                                 batch(p, at));
  }

  CUTLASS_DEVICE static void prefetch(const typename C::Arguments& p, const Tile& at) {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&p.maps[Map], at.col, at.row, batch(p, at));
  }

  CUTLASS_DEVICE void fetch(const char* slot) { Piece::read(held_, slot + Offset); }

  CUTLASS_DEVICE float4 quad(int, int, int group) const {
    const float2 upper = Piece::get(held_, 2 * group), lower = Piece::get(held_, 2 * group + 1);
    return {upper.x, upper.y, lower.x, lower.y};
  }

 private:
  CUTLASS_DEVICE static int batch(const typename C::Arguments& p, const Tile& at) {
    return p.sides[Index].outer_stride ? at.batch : 0;
  }

  typename Piece::Registers held_;
};

template <class... Readers>
struct Sides : Readers... {
  static constexpr int kCount = sizeof...(Readers);
  static constexpr int kStagedBytes = (0 + ... + Readers::kBytes);

  template <class Arguments>
  CUTLASS_DEVICE Sides(const Arguments& p, const Tile& origin) : Readers(p, origin)... {}

  template <class Arguments>
  CUTLASS_DEVICE static void request(const Arguments& p, const Tile& at, char* slot,
                                     uint64_t* barrier) {
    (Readers::request(p, at, slot, barrier), ...);
  }

  template <class Arguments>
  CUTLASS_DEVICE static void prefetch(const Arguments& p, const Tile& at) {
    (Readers::prefetch(p, at), ...);
  }

  CUTLASS_DEVICE void fetch(const char* slot) { (Readers::fetch(slot), ...); }

  CUTLASS_DEVICE void quads(int slab, int col, int group, float4* values) const {
    ((values[Readers::kIndex] = Readers::quad(slab, col, group)), ...);
  }
};

}  // namespace cutlass_tune
