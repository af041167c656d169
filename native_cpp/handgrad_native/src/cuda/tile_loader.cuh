// Loads a matmul's tiles from global memory into shared memory, with the block's own threads.
#pragma once

#include "cuda/tiles.cuh"

// An operand's lines are its rows, or its columns if it is column-major. Aligned ones are dense, and start at multiples
// of 16 bytes. Whole chunks end at such multiples too.
enum class Lines { kStrided, kAligned, kWholeChunks };

// From capability 8.0, cp.async copies a chunk without passing through registers. Without `exists` it writes zeros.
// It goes through L1 (.ca), since a copy into a padded line asks for some sectors twice.
#if __CUDA_ARCH__ >= 800
constexpr bool kCopiesAsynchronously = true;
DEVICE void start_copy(Operand* target, const Operand* source, bool exists) {
    const unsigned address = __cvta_generic_to_shared(target);
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %2, 0; "
                 "cp.async.ca.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(address),
                 "l"(source), "r"(int(exists)));
}
template <int kStillOpen> DEVICE void await_copies() {
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kStillOpen) : "memory");
}
#else
constexpr bool kCopiesAsynchronously = false;
DEVICE void start_copy(Operand*, const Operand*, bool) {}
template <int> DEVICE void await_copies() {}
#endif

// One operand's tiles. Each thread copies the same chunks of every tile, in a few passes.
template <class Shape, int kThreads, Lines kLayout> class TileLoader {
  public:
    // `corner` is the block's first value, and `sides` of its rows (or columns) exist.
    DEVICE TileLoader(const Operand* corner, Index side_stride, Index k_stride, int sides)
        : line_(threadIdx.x / kChunksInLine), start_(threadIdx.x % kChunksInLine * kChunk), sides_(sides),
          line_stride_(kAlongK ? side_stride : k_stride), stride_(kAligned ? 1 : (kAlongK ? k_stride : side_stride)),
          own_(corner + line_ * line_stride_ + start_ * stride_) {}

    // Starts the `share`-th of `shares` of a tile, which covers `size_k` values of K from `first` on.
    // What lies outside the matrix arrives as zeros.
    DEVICE void fetch(Operand* tile, Index first, int size_k, int share, int shares) {
        const int in_line = min(kChunk, (kAlongK ? size_k : sides_) - start_);
        const int lines = in_line > 0 ? (kAlongK ? sides_ : size_k) - line_ : 0;
#pragma unroll
        for (int pass = share * kPasses / shares; pass < (share + 1) * kPasses / shares; ++pass) {
            const Operand* source = own_ + first * (kAlongK ? stride_ : line_stride_) + pass * kAtOnce * line_stride_;
            const int count = pass * kAtOnce >= lines ? 0 : kLayout == Lines::kWholeChunks ? kChunk : in_line;
            if (!kAsynchronous)
                held_[pass] = chunk_at(source, count);
            else if (count % kChunk == 0)
                start_copy(target(tile, pass), source, count > 0);
            else // the end of a line, which must be read no further
                *reinterpret_cast<Chunk*>(target(tile, pass)) = chunk_at(source, count);
        }
    }

    // Without cp.async, chunks wait in registers until now, so that the tensor cores work while they are on their way.
    DEVICE void land(Operand* tile) const {
#pragma unroll
        for (int pass = 0; pass < (kAsynchronous ? 0 : kPasses); ++pass)
            *reinterpret_cast<Chunk*>(target(tile, pass)) = held_[pass];
    }

  private:
    using Chunk = Vector<Operand, kChunk>;

    static constexpr int kLines = Shape::kLines, kLength = Shape::kLength, kPitch = Shape::kPitch;
    static constexpr bool kAlongK = Shape::kAlongK;
    static constexpr bool kAligned = kLayout != Lines::kStrided, kAsynchronous = kAligned && kCopiesAsynchronously;
    static constexpr int kChunksInLine = kLength / kChunk, kAtOnce = kThreads / kChunksInLine;
    static constexpr int kPasses = kLines / kAtOnce;
    static_assert(kPasses * kAtOnce == kLines);

    DEVICE Chunk chunk_at(const Operand* source, int count) const {
        if (kAligned && count == kChunk)
            return vector_at<kChunk>(source);
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
            chunk.values[i] = i < count ? source[i * stride_] : Operand(0.0f);
        return chunk;
    }

    DEVICE Operand* target(Operand* tile, int pass) const { return tile + (pass * kAtOnce + line_) * kPitch + start_; }

    const int line_, start_, sides_;
    const Index line_stride_, stride_;
    const Operand* const own_;
    Chunk held_[kPasses];
};

// The pairs of tiles that `multiply` asks for: one of a, and one of b.
template <class T, bool kARowMajor, bool kBRowMajor, Lines kALines, Lines kBLines> class ThreadLoader {
  public:
    using ATile = Tile<T::kRows, T::kSizeK, kARowMajor>;
    using BTile = Tile<T::kColumns, T::kSizeK, !kBRowMajor>;

    KTiles k_tiles;

    DEVICE ThreadLoader(const Tensor<Operand>& a, const Tensor<Operand>& b, const Grid& grid, const Block& block)
        : k_tiles(grid, block, T::kSizeK),
          a_(a.at(block.rows.first, 0), a.row_stride, a.column_stride, block.rows.size()),
          b_(b.at(0, block.columns.first), b.column_stride, b.row_stride, block.columns.size()),
          last_((grid.size_k - 1) / T::kSizeK), last_k_((grid.size_k - 1) % T::kSizeK + 1) {}

    // Starts a share of the next pair of tiles.
    DEVICE void fetch(Operand* pair, int share, int shares) {
        const int size_k = k_tiles.next < 0 || k_tiles.next > last_ ? 0 : k_tiles.next < last_ ? T::kSizeK : last_k_;
        a_.fetch(pair, Index(k_tiles.next) * T::kSizeK, size_k, share, shares);
        b_.fetch(pair + ATile::kValues, Index(k_tiles.next) * T::kSizeK, size_k, share, shares);
    }

    // Follows the pair's last share.
    DEVICE void close(Operand* pair) {
        a_.land(pair);
        b_.land(pair + ATile::kValues);
        await_copies<T::kStages - 2>();
        k_tiles.next -= k_tiles.blocks;
    }

    // Gives up the pair that this warp has been reading, and returns when the oldest of the others has arrived.
    DEVICE void await_oldest() const { __syncthreads(); }

    DEVICE void drain() const { await_copies<0>(); }

  private:
    TileLoader<ATile, T::kThreads, kALines> a_;
    TileLoader<BTile, T::kThreads, kBLines> b_;
    const int last_, last_k_;
};
