// Loads a matmul's tiles with TMA, on capability 9.0. The interface is that of ThreadLoader in tile_loader.cuh.
//
// Copies into padded lines ask the L2 cache for 1.4 to 1.6 times their bytes, and that limits a large matmul. So two
// neighbouring blocks, which need the same tile of a, form a cluster, and each multicasts half of it. TMA
// cannot pad, so it is told that a line is longer than it is. It fills in zeros outside the matrix.
#pragma once

#include "cuda/tiles.cuh"

// A CUtensorMap, which describes an operand and the box that one copy moves: here, one panel.
struct alignas(64) TensorMap {
    unsigned char bytes[128];
};

template <class T, bool kARowMajor, bool kBRowMajor> class TmaLoader {
  public:
    using ATile = Tile<T::kRows, T::kSizeK, kARowMajor, 2>;
    using BTile = Tile<T::kColumns, T::kSizeK, !kBRowMajor>;

    KTiles k_tiles;

    DEVICE TmaLoader(const TensorMap& a, const TensorMap& b, const Grid& grid, const Block& block)
        : k_tiles(grid, block, T::kSizeK), a_(a), b_(b), top_(block.rows.first), left_(block.columns.first) {
        if (threadIdx.x < T::kStages) {
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full(threadIdx.x)));
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(empty(threadIdx.x)), "r"(2 * T::kThreads / kWarp));
            asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
        }
        cluster_sync();
    }

    // One thread starts both copies, as late in the step as it can: by then no warp should still be reading.
    DEVICE void fetch(Operand* pair, int share, int shares) const {
        if (share != shares - 1 || threadIdx.x != 0 || k_tiles.next < 0)
            return;
        if (closed_ >= T::kStages)
            await(empty(closed_), closed_ / T::kStages - 1);
        const unsigned arrival = full(closed_), bytes = sizeof(Operand) * (ATile::kValues + BTile::kValues);
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(arrival), "r"(bytes) : "memory");
        const int half = blockIdx.x % 2, top = top_ + half * T::kRows / 2, term = k_tiles.next * T::kSizeK;
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%0], [%1, {%2, %3}], [%4], 3;" ::"r"(address(pair + half * ATile::kPanelValues)),
                     "l"(&a_), "r"(kARowMajor ? term : top), "r"(kARowMajor ? top : term), "r"(arrival)
                     : "memory");
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];" ::"r"(address(pair + ATile::kValues)),
                     "l"(&b_), "r"(kBRowMajor ? left_ : term), "r"(kBRowMajor ? term : left_), "r"(arrival)
                     : "memory");
    }

    DEVICE void close(Operand*) { ++closed_, k_tiles.next -= k_tiles.blocks; }

    // A warp tells both blocks that it has read the last pair. It waits for no other warp, so they drift apart, and
    // one loads fragments while another multiplies.
    DEVICE void await_oldest() {
        __syncwarp();
        if (awaited_ > 0 && threadIdx.x % kWarp < 2)
            asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
                         "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(empty(awaited_ - 1)),
                         "r"(threadIdx.x % kWarp)
                         : "memory");
        if (awaited_ < k_tiles.steps)
            await(full(awaited_), awaited_ / T::kStages);
        ++awaited_;
    }

    // A block must not end while its neighbour can still signal to it.
    DEVICE void drain() const { cluster_sync(); }

  private:
    static DEVICE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

    // A stage's barriers count the bytes that have arrived, and the warps of both blocks that have read them.
    static DEVICE unsigned full(unsigned pair) {
        __shared__ std::uint64_t barriers[2 * T::kStages];
        return address(barriers + pair % T::kStages);
    }
    static DEVICE unsigned empty(unsigned pair) { return full(pair) + sizeof(std::uint64_t) * T::kStages; }

    static DEVICE void await(unsigned barrier, unsigned round) {
        asm volatile(
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier),
            "r"(round % 2)
            : "memory");
    }

    static DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

    const TensorMap &a_, &b_;
    const int top_, left_;
    unsigned closed_ = 0, awaited_ = 0; // pairs
};
