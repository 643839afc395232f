// The epilogue that runs a generated program on each element of one product, or of a gated pair.
//
// As in the plain one, each warp works alone on its 16 rows of a slab, a piece at a time. A piece
// has a slot of shared memory. TMA brings its side matrices there while the main loop runs, and
// its results leave from the same slot.
#pragma once

#include "epilogue/functions.cuh"
#include "common/pipeline.cuh"
#include "epilogue/scatter.cuh"
#include "epilogue/sides.cuh"
#include "epilogue/totals.cuh"

namespace cutlass_tune {

// `Params::maps` has the tensor maps of the stores, and then those of the staged side inputs.
template <class Plain, int Products, int PieceCols, int Slots, int SlotBytes>
struct FusedConfig : Plain {
  static constexpr int kProducts = Products;
  static constexpr int kOutN = Plain::kTileN / Products;
  static constexpr int kPieceCols = PieceCols, kSlots = Slots, kSlotBytes = SlotBytes;

  static_assert(kOutN % PieceCols == 0 && Slots >= 2 && Slots <= kMaxSlots);
  static_assert(Slots * SlotBytes <= Plain::kStoreBuffers * kStoreBufferBytes);
};

// The `Index`-th result, which leaves from `Offset` bytes into a slot.
template <class C, int Index, class Element_, int Offset>
class Store {
  using Piece = Staged<Element_, C::kPieceCols>;

 public:
  using Element = Element_;

  CUTLASS_DEVICE void set(int pair, const float* left, const float* right) {
    Piece::set(held_, pair, {left[Index], right[Index]});
  }
  CUTLASS_DEVICE void write(char* slot) const { Piece::write(held_, slot + Offset); }
  CUTLASS_DEVICE static void send_one(const typename C::Arguments& p, const Tile& at, char* slot) {
    cute::SM90_TMA_STORE_3D::copy(&p.maps[Index], slot + Offset, at.col, at.row, at.batch);
  }
  CUTLASS_DEVICE static void send(const typename C::Arguments& p, Tile at, char* slot, int stores) {
    if constexpr (C::kHead > 0) {
      if (Index == stores - 1) {
        at.col = first_copy<C>(p, at.col);
        CUTLASS_PRAGMA_NO_UNROLL
        for (int copy = 1; copy < p.copies; ++copy, at.col += C::kHead) send_one(p, at, slot);
      }
    }
    send_one(p, at, slot);
  }

 private:
  typename Piece::Registers held_;
};

template <class... Each>
struct Stores : Each... {
  static constexpr int kCount = sizeof...(Each);

  CUTLASS_DEVICE void set(int pair, const float* left, const float* right) {
    (Each::set(pair, left, right), ...);
  }
  CUTLASS_DEVICE void write(char* slot) const { (Each::write(slot), ...); }
  template <class Arguments>
  CUTLASS_DEVICE static void send(const Arguments& p, const Tile& at, char* slot) {
    (Each::send(p, at, slot, kCount), ...);
  }
};

// `Program` has the types `Inputs` (Sides), `Outputs` (Stores) and `Statistics` (Totals), and the
// functions `apply` and `summand`. After the outputs' values, `apply` gives the statistics'.
template <class C, class Program>
class FusedEpilogue {
  using Inputs = typename Program::Inputs;
  using Outputs = typename Program::Outputs;
  using Statistics = typename Program::Statistics;
  static constexpr bool kStages = Inputs::kStagedBytes > 0;
  static constexpr int kPiecesAcross = C::kOutN / C::kPieceCols;
  static constexpr int kPieces = C::kSlabs * kPiecesAcross;
  static constexpr int kHeadCols = C::kHead ? C::kHead : C::kOutN, kHeads = C::kOutN / kHeadCols;
  static constexpr int kSides = Inputs::kCount;

  // What a program reads for this lane's four values in 8 columns.
  struct Sources {
    typename C::Sum products[4][2];
    float4 quads[2 * kSides + 2];

    CUTLASS_DEVICE void sides(int i, float* values) const {
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 2 * kSides + 2; ++j) {
        values[j] = i == 0 ? quads[j].x : i == 1 ? quads[j].y : i == 2 ? quads[j].z : quads[j].w;
      }
    }
  };
  using Slab = typename C::Sum[C::kSlabRegisters];
  using Results = float[C::kPieceCols / 8][4][Outputs::kCount + Statistics::kCount];

  // What a slab's pieces share, for this lane's two rows.
  struct AcrossPieces {
    float2 head_sums[kHeads];
    Statistics totals[2];
  };

 public:
  CUTLASS_DEVICE static void prefetch_maps(const typename C::Arguments& p) {
    CUTLASS_PRAGMA_UNROLL
    for (const auto& map : p.maps) cute::prefetch_tma_descriptor(&map);
    if constexpr (kWeights<C> == 2) cute::prefetch_tma_descriptor(&p.second_b);
  }

  CUTLASS_DEVICE FusedEpilogue(const typename C::Arguments& p, SharedStorage<C>& smem, int warp)
      : p_(p), slots_(smem.store[warp][0]), landed_(smem.landed[warp]) {
    if constexpr (kStages) {
      if (lane_id() < C::kSlots) landed_[lane_id()].init(1);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
    }
  }

  CUTLASS_DEVICE Inputs begin(const Tile& origin) {
    if constexpr (kStages) {
      if (lane_id() == 0) {
        cute::tma_store_wait<0>();
        CUTLASS_PRAGMA_UNROLL
        for (int piece = 0; piece < kPieces; ++piece) {
          if (piece < C::kSlots) {
            request(origin, piece);
          } else {
            Inputs::prefetch(p_, for_loads<C>(p_, corner(origin, piece)));
          }
        }
      }
      __syncwarp();
    }
    if constexpr (C::kScatters) scatter_.begin(p_, origin);
    return Inputs(p_, origin);
  }

  CUTLASS_DEVICE void store(const typename C::Accumulator& acc, Inputs& inputs,
                            const Tile& origin) {
    // Not a loop: the compiler gives up unrolling a long program, and would index the registers.
    store_pieces(acc, inputs, origin, cute::make_index_sequence<kPieces>{});
  }

 private:
  // Within the tile. The pieces at one place in each head follow one another.
  CUTLASS_DEVICE static int first_column(int piece) {
    return piece % kHeads * kHeadCols + piece % kPiecesAcross / kHeads * C::kPieceCols;
  }

  CUTLASS_DEVICE static Tile corner(const Tile& origin, int piece) {
    return {origin.batch, origin.row + piece / kPiecesAcross * 64,
            origin.col + first_column(piece)};
  }

  CUTLASS_DEVICE void request(const Tile& origin, int piece) {
    const int slot = piece % C::kSlots;
    landed_[slot].arrive_and_expect_tx(Inputs::kStagedBytes);
    Inputs::request(p_, for_loads<C>(p_, corner(origin, piece)), slots_ + slot * C::kSlotBytes,
                    reinterpret_cast<uint64_t*>(&landed_[slot]));
  }

  template <size_t... Piece>
  CUTLASS_DEVICE void store_pieces(const typename C::Accumulator& acc, Inputs& inputs,
                                   const Tile& origin, cute::index_sequence<Piece...>) {
    AcrossPieces shared = {};
    (store_piece(acc, inputs, origin, Piece, shared), ...);
  }

  CUTLASS_DEVICE void store_piece(const typename C::Accumulator& acc, Inputs& inputs,
                                  const Tile& origin, int piece, AcrossPieces& shared) {
    const int slab = piece / kPiecesAcross, index = kStages ? piece % C::kSlots : next_;
    char* slot = slots_ + index * C::kSlotBytes;
    if constexpr (kStages) {
      landed_[index].wait(phases_ >> index & 1);
      phases_ ^= 1 << index;
    }
    inputs.fetch(slot, slab, first_column(piece));
    if constexpr (C::kSumsHeads) {
      if (piece % kPiecesAcross == 0) sum_heads(acc[slab], inputs, slab, shared.head_sums);
    }

    Outputs outputs;
    Results results;
    compute(acc[slab], inputs, piece, shared.head_sums[piece % kHeads], results, outputs);
    if constexpr (Statistics::kCount > 0) add_to_totals(results, origin, piece, shared.totals);
    if constexpr (Outputs::kCount == 0 && !kStages) return;

    if constexpr (!kStages) {
      if (!C::kScatters && lane_id() == 0) cute::tma_store_wait<C::kSlots - 1>();
      next_ = next_ + 1 == C::kSlots ? 0 : next_ + 1;
    }
    __syncwarp();
    outputs.write(slot);
    if constexpr (C::kScatters) {
      __syncwarp();
      const int col = corner(origin, piece).col;
      return scatter_.template send<typename Outputs::Element>(p_, slab, col, slot);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane_id() == 0) {
      Outputs::send(p_, corner(origin, piece), slot);
      cute::tma_store_arrive();
      if (kStages && piece > 0 && piece - 1 + C::kSlots < kPieces) {
        cute::tma_store_wait<1>();  // the piece before has left its slot
        request(origin, piece - 1 + C::kSlots);
      }
    }
  }

  // N is a multiple of 8, so a group of columns lies wholly inside the matrix or outside it.
  CUTLASS_DEVICE void add_to_totals(const Results& results, const Tile& origin, int piece,
                                    Statistics (&totals)[2]) const {
    const int used = (p_.n - corner(origin, piece).col) >> 2;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      totals[half].template add<C::kPieceCols / 4>(used, [&](int i, int statistic) {
        return results[i / 2][2 * half + i % 2][Outputs::kCount + statistic];
      });
      if (piece % kPiecesAcross < kPiecesAcross - 1) continue;
      leave(totals[half], origin, corner(origin, piece).row + half * 8 + lane_id() / 4);
      totals[half] = {};
    }
  }

  // For finish_rows.cuh.
  CUTLASS_DEVICE void leave(Statistics own, const Tile& origin, int row) const {
    own.template gather<4>();
    if (lane_id() % 4 || row >= p_.m || origin.col >= p_.n) return;
    const size_t number = row_number<C>(p_, origin.batch, row);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Statistics::kWords; ++i) {
      *word_of<float, Statistics>(p_, origin.col / C::kOutN, i, number) = own.words[i];
    }
  }

  CUTLASS_DEVICE static void compute(const Slab& slab, Inputs& inputs, int piece, float2 head_sum,
                                     Results& all, Outputs& outputs) {
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < C::kPieceCols / 8; ++group) {
      const int col = first_column(piece) + 8 * group, partner = col ^ C::kHead / 2;
      Sources from = {};
      inputs.quads(piece / kPiecesAcross, col, group, from.quads);
      take(slab, col, from.products);
      if constexpr (C::kReadsPartners) {
        inputs.quads(piece / kPiecesAcross, partner, group, from.quads + kSides);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) from.products[i][1] = slab[partner / 2 + i];
      }
      const float is_second = partner < col;
      from.quads[2 * kSides] = {head_sum.x, head_sum.x, head_sum.y, head_sum.y};
      from.quads[2 * kSides + 1] = {is_second, is_second, is_second, is_second};

      auto& results = all[group];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        float sides[2 * kSides + 2];
        from.sides(i, sides);
        Program::apply(from.products[i], sides, results[i]);
      }
      outputs.set(2 * group, results[0], results[1]);
      outputs.set(2 * group + 1, results[2], results[3]);
    }
  }

  // Four lanes share a row. Each adds up its own columns in order, and then those of the others.
  CUTLASS_DEVICE static void sum_heads(const Slab& slab, Inputs& inputs, int which,
                                       float2 (&sums)[kHeads]) {
    CUTLASS_PRAGMA_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      float rows[2] = {};
      CUTLASS_PRAGMA_UNROLL
      for (int col = head * kHeadCols; col < (head + 1) * kHeadCols; col += 8) {
        Sources from = {};
        inputs.quads(which, col, 0, from.quads);
        take(slab, col, from.products);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          float sides[2 * kSides + 2], summand;
          from.sides(i, sides);
          Program::summand(from.products[i], sides, &summand);
          rows[i / 2] += summand;
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (float& row : rows) {
        row += __shfl_xor_sync(~0u, row, 1);
        row += __shfl_xor_sync(~0u, row, 2);
      }
      sums[head] = {rows[0], rows[1]};
    }
  }

  // This lane's four values of each product, in the 8 columns of the output from `col` on.
  CUTLASS_DEVICE static void take(const Slab& slab, int col, typename C::Sum (&products)[4][2]) {
    CUTLASS_PRAGMA_UNROLL
    for (int j = 0; j < C::kProducts; ++j) {
      if constexpr (C::kAlternates) {
        // A row's four lanes hold its columns 0 to 3 and 4 to 7 in turn, and want them in pairs.
        const int lane = lane_id() % 4, source = lane % 2 * 2 + lane / 2;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; i += 2) {
          const auto left = slab[col + i + j], right = slab[col + 4 + i + j];
          const auto x = __shfl_sync(~0u, lane % 2 ? right : left, source, 4);
          const auto y = __shfl_sync(~0u, lane % 2 ? left : right, source ^ 1, 4);
          products[i][j] = lane < 2 ? x : y;
          products[i + 1][j] = lane < 2 ? y : x;
        }
      } else {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) products[i][j] = slab[(j * C::kOutN + col) / 2 + i];
      }
    }
  }

  const typename C::Arguments& p_;
  Scatter<C> scatter_;
  char* slots_;
  cutlass::arch::ClusterTransactionBarrier* landed_;
  int next_ = 0;         // without side matrices, the slots are a ring
  uint32_t phases_ = 0;  // with them, one bit for each slot's barrier
};

}  // namespace cutlass_tune
