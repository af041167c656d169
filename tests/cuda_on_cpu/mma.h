// WMMA, with the first thread of each warp holding all of a fragment.
#pragma once

#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum { mem_row_major };

template <class Use, int, int, int, class Element, class Layout = void> struct fragment {
    float cells[16][16];
};

template <class Fragment> void fill_fragment(Fragment& f, float value) {
    if (threadIdx.x % 32 == 0)
        std::fill_n(&f.cells[0][0], 256, value);
}

template <class Use, class Element, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, Element, Layout>& f, const Element* source, unsigned pitch) {
    for (int i = 0; threadIdx.x % 32 == 0 && i < 16; ++i)
        for (int j = 0; j < 16; ++j)
            f.cells[i][j] = source[std::is_same_v<Layout, row_major> ? i * pitch + j : j * pitch + i];
}

template <class Sums, class A, class B> void mma_sync(Sums& sums, const A& a, const B& b, const Sums& start) {
    if (threadIdx.x % 32 != 0)
        return;
    sums = start;
    for (int i = 0; i < 16; ++i)
        for (int k = 0; k < 16; ++k)
            for (int j = 0; j < 16; ++j)
                sums.cells[i][j] += a.cells[i][k] * b.cells[k][j];
}

template <class Sums> void store_matrix_sync(float* target, const Sums& sums, unsigned pitch, int) {
    for (int i = 0; threadIdx.x % 32 == 0 && i < 16; ++i)
        std::copy_n(sums.cells[i], 16, target + i * pitch);
}

} // namespace nvcuda::wmma
