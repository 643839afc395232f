// The swapped kernel's scheduler: the blocks of a cluster divide the K of one tile.
#pragma once

#include "common/work.cuh"
#include "swapped/swapped_config.cuh"

namespace cutlass_tune {

// A cluster has one tile, unless some SMs are reserved for other work.
template <class C>
class ClusterScheduler {
 public:
  Work work;  // the host sees to it that each block has some of K

  CUTLASS_DEVICE explicit ClusterScheduler(const Params& p)
      : along_m_((p.m - 1) / C::kTileM + 1),
        along_n_((p.n - 1) / C::kOutN + 1),
        batches_(p.batch),
        items_(along_m_ * along_n_ * p.batch),
        clusters_(own_clusters<C>(p, cute::cluster_grid_dims().x)) {
    const unsigned all = k_blocks<C>(p);
    work.first_k_block = all * rank() / split();
    work.k_blocks = all * (rank() + 1) / split() - work.first_k_block;
    go_to(own_cluster<C>(p, cute::cluster_id_in_grid().x));
  }

  CUTLASS_DEVICE bool is_last() const { return item_ + clusters_ >= items_; }
  CUTLASS_DEVICE void next() { go_to(item_ + clusters_); }

 private:
  // Tiles that read the same columns of B run together. Batches may have picked the same B.
  CUTLASS_DEVICE void go_to(unsigned item) {
    constexpr bool kPicks = C::kRouting == Routing::Picked;
    const unsigned line = item / along_m_, count = kPicks ? batches_ : along_n_;
    const unsigned outer = line / count, inner = line - outer * count;
    item_ = item;
    work.tile = {int(kPicks ? inner : outer), int(item - line * along_m_) * C::kTileM,
                 int(kPicks ? outer : inner) * C::kOutN};
  }

  unsigned along_m_, along_n_, batches_, items_, clusters_, item_;
};

}  // namespace cutlass_tune
