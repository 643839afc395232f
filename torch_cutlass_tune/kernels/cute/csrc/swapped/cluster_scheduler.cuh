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
        items_(along_m_ * along_n_ * p.batch) {
    const unsigned all = k_blocks<C>(p);
    work.first_k_block = all * rank() / split();
    work.k_blocks = all * (rank() + 1) / split() - work.first_k_block;
    go_to(cute::cluster_id_in_grid().x);
  }

  CUTLASS_DEVICE bool is_last() const { return item_ + cute::cluster_grid_dims().x >= items_; }
  CUTLASS_DEVICE void next() { go_to(item_ + cute::cluster_grid_dims().x); }

 private:
  // Tiles that read the same columns of B run together.
  CUTLASS_DEVICE void go_to(unsigned item) {
    const unsigned column = item / along_m_, batch = column / along_n_;
    item_ = item;
    work.tile = {int(batch), int(item - column * along_m_) * C::kTileM,
                 int(column - batch * along_n_) * C::kOutN};
  }

  unsigned along_m_, along_n_, items_, item_;
};

}  // namespace cutlass_tune
