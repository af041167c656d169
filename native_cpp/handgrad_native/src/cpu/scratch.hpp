// Memory for intermediate matrices: a stack that keeps what it has grown to, so steps soon stop allocating.
#pragma once

#include <memory>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/matrix.hpp"

constexpr Index kLine = 16;          // the floats in a cache line
constexpr Index kL2Floats = 1 << 18; // and in a core's L2 cache, which is taken to be 1 MiB

class Scratch {
    struct Top {
        std::size_t chunk = 0;
        Index used = 0;
    };

  public:
    // What is taken during the life of a Scope is given back at its end.
    class Scope {
      public:
        explicit Scope(Scratch& scratch) : scratch_(scratch), top_(scratch.top_) {}
        ~Scope() { scratch_.top_ = top_; }

      private:
        Scratch& scratch_;
        Top top_;
    };

    void clear() { top_ = {}; }

    // Each row starts on a cache line. Rows that are a multiple of 1 KiB long would all compete for a few sets of the
    // cache, so those get one line more.
    Matrix matrix(Index rows, Index columns) {
        const Index lines = ceil_div(columns, kLine), pitch = kLine * (lines + (lines % 16 == 0));
        return {take(rows * pitch), rows, columns, pitch, 1};
    }

    // The same, column by column: a few long columns fill vectors better than many short rows.
    Matrix columns(Index rows, Index columns) { return matrix(columns, rows).T(); }

  private:
#ifdef __SANITIZE_ADDRESS__
    static constexpr Index kLeastChunk = 0; // so that the sanitizer sees where each matrix ends
    static constexpr std::align_val_t kAlignment{4 * kLine};
#else
    static constexpr Index kLeastChunk = 1 << 19;
    static constexpr std::align_val_t kAlignment{4 * kLeastChunk}; // a huge page
#endif

    struct Free {
        void operator()(float* floats) const { ::operator delete(floats, kAlignment); }
    };

    struct Chunk {
        std::unique_ptr<float, Free> floats;
        Index size = 0;
    };

    __attribute__((noinline)) float* take(Index floats) {
        if (top_.used > 0 && (kLeastChunk == 0 || top_.used + floats > chunks_[top_.chunk].size))
            top_ = {top_.chunk + 1, 0};
        if (top_.chunk == chunks_.size())
            chunks_.emplace_back();
        Chunk& chunk = chunks_[top_.chunk];
        if (chunk.size < floats || (kLeastChunk == 0 && chunk.size != floats)) {
            chunk = {};
            const Index size = floats > kLeastChunk ? floats : kLeastChunk;
            chunk.floats.reset(static_cast<float*>(::operator new(4 * size, kAlignment)));
#ifdef MADV_HUGEPAGE // small pages miss the TLB, and fall unevenly on the sets of the L2 cache
            madvise(chunk.floats.get(), 4 * size, MADV_HUGEPAGE);
#endif
            chunk.size = size;
        }
        top_.used += floats;
        return chunk.floats.get() + top_.used - floats;
    }

    std::vector<Chunk> chunks_;
    Top top_;
};
