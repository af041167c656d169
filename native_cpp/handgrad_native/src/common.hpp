// Indices and the dropout hash, which are the same on a CPU and on a GPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

using Index = std::int64_t;

HOST_DEVICE Index smaller(Index a, Index b) { return a < b ? a : b; }

HOST_DEVICE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// A dropout site's keys. A value is kept if odd_hash(rows + its row) odd_hash(columns + its column) ≥ rate 2³².
struct DropoutKey {
    std::uint32_t rows, columns;
};

// Chris Wellons's lowbias32 permutation, made odd.
HOST_DEVICE std::uint32_t odd_hash(std::uint32_t word) {
    word = (word ^ (word >> 16)) * 0x7FEB352Du;
    word = (word ^ (word >> 15)) * 0x846CA68Bu;
    return (word ^ (word >> 16)) | 1u;
}

// The row that place (row, column) of a rolled matrix comes from, for column < rows and a step of ±1.
HOST_DEVICE Index rolled_row(Index row, Index column, Index step, Index rows) {
    const Index source = row - step * column;
    return source < 0 ? source + rows : source >= rows ? source - rows : source;
}
