// A main loop for narrow weights. They are the MMAs' register operand, and are widened on the way.
#pragma once

#include "common/main_loop.cuh"

namespace cutlass_tune {

// A thread's part of 16 columns by 16 of K. Each register has two neighbours along K, for the
// thread's first and second column in turn: at 2 * (lane % 4), and then 8 further on.
using Fragment = uint32_t[4];

template <class Atom, size_t... I>
CUTLASS_DEVICE void mma(const Fragment& a, uint64_t b, float* acc, bool add,
                        cute::index_sequence<I...>) {
  Atom::fma(a[0], a[1], a[2], a[3], b, acc[I]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Widens one batch of fragments while the tensor cores multiply the batch before.
//
// `Storage::Left::Reader` is told when a block of K begins, and then gives its fragments in order.
template <class C>
struct WideningLoop {
  // A stage has an even number of batches, so that two sets of registers can take turns.
  static constexpr int kSteps = C::kTileM > 192 ? 1 : C::kTileM > 128 || C::kTileK == 64 ? 2 : 4;

  template <class Storage, class Callback>
  CUTLASS_DEVICE static void multiply(const Params& p, const Work& work, Storage& smem,
                                      RingPosition<C::kStages>& ring, int,
                                      typename C::Accumulator& acc, Callback issued) {
    using Right = typename Storage::Right;
    typename Storage::Left::Reader reader(p, work);
    int in_flight = 0;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int block = 0; block < work.k_blocks; ++block, ring.next()) {
      reader.begin(work.first_k_block + block);
      smem.full[ring.stage].wait(ring.phase);
      const uint64_t b = Right::descriptor(smem.b[ring.stage]);
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < C::kTileK; k += 16 * kSteps) {
        Fragment batch[kSteps];
        CUTLASS_PRAGMA_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          reader.read(smem.a[ring.stage], k + 16 * step, batch[step]);
        }
        fence(batch);
        cute::warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          mma<typename C::Math::Atom>(batch[step], b + Right::offset(0, k + 16 * step), acc[0],
                                      block > 0 || k + step > 0,
                                      cute::make_index_sequence<C::kSlabRegisters>{});
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (k == 0 && block > 0) smem.release(in_flight);
      }
      in_flight = ring.stage;
    }
    issued();
    cute::warpgroup_wait<0>();
    smem.release(in_flight);
    fence(acc);
  }
};

}  // namespace cutlass_tune
