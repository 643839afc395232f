// The side inputs of a fused epilogue, read in the layout of the accumulator.
//
// A reader is made before a tile's main loop, and `fetch` is called before each piece. `quad` gives
// this lane's four values in one run of 8 columns, which starts `col` columns into the tile and is
// the `group`-th of its piece.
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
  CUTLASS_DEVICE void fetch(const char*, int, int) {}
};

// One row for all rows of a batch, or of an expert. The warp holds it, and hands it out by shuffle.
template <class C, int Index, class Element, int Width = 0>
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
      const int col = Width ? 32 * i + lane_id() : min(origin.col + 32 * i + lane_id(), p.n - 1);
      held_[i] = row[column_of<Width>(col) * side.col_stride];
    }
  }

  CUTLASS_DEVICE float4 quad(int, int col, int) const {
    const float mine = float(held_[col / 32 % kRegisters]);
    const int lane = col % 32 + lane_id() % 4 * 2;
    const float x = __shfl_sync(~0u, mine, lane), y = __shfl_sync(~0u, mine, lane + 1);
    return {x, y, x, y};
  }

 private:
  static constexpr int kRegisters = ((Width ? Width : C::kOutN) + 31) / 32;
  Element held_[kRegisters];
};

// One value for a whole row, which includes a scalar.
template <class C, int Index, class Element, int = 0>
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
template <class C, int Index, class Element, int Width = 0>
class StridedSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE StridedSide(const typename C::Arguments& p, const Tile& origin)
      : p_(p), origin_(origin) {}

  CUTLASS_DEVICE float4 quad(int slab, int col, int) const {
    const SideParams& side = p_.sides[Index];
    const int row = origin_.row + slab * 64 + lane_id() / 4;
    const Element* upper = line_of<Element>(side, row_number<C>(p_, origin_.batch, row));
    const Element* lower = line_of<Element>(side, row_number<C>(p_, origin_.batch, row + 8));
    const int first = min(origin_.col + col + lane_id() % 4 * 2, p_.n - 2);
    const int64_t x = column_of<Width>(first) * side.col_stride;
    const int64_t y = x + side.col_stride;
    return {float(upper[x]), float(upper[y]), float(lower[x]), float(lower[y])};
  }

 private:
  const typename C::Arguments& p_;
  Tile origin_;
};

// A matrix of `Width` columns that is the same for all heads, as a rotation's cosines are. A piece
// of the first head loads it, and the pieces at that place in the other heads come next.
template <class C, int Index, class Element, int Width>
class RepeatedSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE RepeatedSide(const typename C::Arguments& p, const Tile& origin)
      : p_(p), batch_(origin.batch), row_(origin.row) {}

  CUTLASS_DEVICE void fetch(const char*, int slab, int col) {
    if (col >= C::kHead) return;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = row_ + slab * 64 + half * 8 + lane_id() / 4;
      const Element* line = line_of<Element>(p_.sides[Index], row_number<C>(p_, batch_, row));
      const Pair* pairs = reinterpret_cast<const Pair*>(line) + lane_id() % 4;
      CUTLASS_PRAGMA_UNROLL
      for (int group = 0; group < C::kPieceCols / 8; ++group) {
        held_[group][half] = pairs[column_of<Width>(col + 8 * group) / 2];
      }
    }
  }

  CUTLASS_DEVICE float4 quad(int, int, int group) const {
    const Pair &upper = held_[group][0], &lower = held_[group][1];
    return {float(upper.x), float(upper.y), float(lower.x), float(lower.y)};
  }

 private:
  struct alignas(2 * sizeof(Element)) Pair {
    Element x, y;
  };

  const typename C::Arguments& p_;
  int batch_, row_;
  Pair held_[C::kPieceCols / 8][2];
};

// A table, in which each row looks up a row. For an expert's bias, all of a warp find the same one,
// which is then read as a `RowSide`.
template <class C, int Index, class Element>
class LookupSide : public Unstaged<Index> {
 public:
  CUTLASS_DEVICE LookupSide(const typename C::Arguments& p, const Tile& origin)
      : p_(p),
        first_(p, origin, found(p, origin, 0) * p.sides[Index].row_stride),
        col_(origin.col + lane_id() % 4 * 2) {
    const int first = found(p, origin, 0);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * C::kSlabs; ++i) {
      const int own = found(p, origin, i / 2 * 64 + i % 2 * 8 + lane_id() / 4);
      others_[i] = own == first ? -1 : own;
    }
  }

  CUTLASS_DEVICE float4 quad(int slab, int col, int group) const {
    float4 values = first_.quad(slab, col, group);
    read(others_[2 * slab], col, values.x, values.y);
    read(others_[2 * slab + 1], col, values.z, values.w);
    return values;
  }

 private:
  CUTLASS_DEVICE static int found(const typename C::Arguments& p, const Tile& origin, int row) {
    return looked_up<C>(p, row_number<C>(p, origin.batch, origin.row + row));
  }

  CUTLASS_DEVICE void read(int row, int col, float& left, float& right) const {
    if (row < 0) return;
    const SideParams& side = p_.sides[Index];
    const Element* at = static_cast<const Element*>(side.data) + row * side.row_stride +
                        min(col_ + col, p_.n - 2) * side.col_stride;
    left = float(at[0]);
    right = float(at[side.col_stride]);
  }

  const typename C::Arguments& p_;
  RowSide<C, Index, Element> first_;
  int col_, others_[2 * C::kSlabs];  // -1 for a row that finds the warp's first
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

  CUTLASS_DEVICE void fetch(const char* slot, int, int) { Piece::read(held_, slot + Offset); }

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

template <class... Each>
struct Members {
  template <class... Any>
  CUTLASS_DEVICE Members(const Any&...) {}
  template <class Visit>
  CUTLASS_DEVICE void visit(Visit) {}
};

template <class First, class... Rest>
struct Members<First, Rest...> {
  First first;
  Members<Rest...> rest;

  template <class Arguments>
  CUTLASS_DEVICE Members(const Arguments& p, const Tile& origin)
      : first(p, origin), rest(p, origin) {}

  template <class Visit>
  CUTLASS_DEVICE void visit(Visit each) {
    each(first);
    rest.visit(each);
  }
};

// The readers are members. As bases, one could lie in the padding at the end of another, and NVRTC
// 13.0 then mixes up their values.
template <class... Readers>
struct Sides {
  static constexpr int kCount = sizeof...(Readers);
  static constexpr int kStagedBytes = (0 + ... + Readers::kBytes);

  template <class Arguments>
  CUTLASS_DEVICE Sides(const Arguments& p, const Tile& origin) : each_(p, origin) {}

  template <class Arguments>
  CUTLASS_DEVICE static void request(const Arguments& p, const Tile& at, char* slot,
                                     uint64_t* barrier) {
    (Readers::request(p, at, slot, barrier), ...);
  }

  template <class Arguments>
  CUTLASS_DEVICE static void prefetch(const Arguments& p, const Tile& at) {
    (Readers::prefetch(p, at), ...);
  }

  CUTLASS_DEVICE void fetch(const char* slot, int slab, int col) {
    each_.visit([&](auto& reader) { reader.fetch(slot, slab, col); });
  }

  CUTLASS_DEVICE void quads(int slab, int col, int group, float4* values) {
    each_.visit([&](auto& reader) { values[reader.kIndex] = reader.quad(slab, col, group); });
  }

 private:
  Members<Readers...> each_;
};

}  // namespace cutlass_tune
