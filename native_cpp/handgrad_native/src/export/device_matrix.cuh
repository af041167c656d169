// Matrices in the GPU's memory, as the host sees them.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <vector>

#include "cuda/stage.cuh"

inline void check(cudaError_t status) {
    if (status != cudaSuccess) {
        std::fprintf(stderr, "CUDA error: %s\n", cudaGetErrorString(status));
        std::exit(1);
    }
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int threads, int shared_bytes, const Arguments& arguments) {
    if (shared_bytes > 48 * 1024) // more than this has to be asked for
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    kernel<<<unsigned(arguments.grid.blocks()), threads, shared_bytes>>>(arguments);
    check(cudaGetLastError());
}

inline Index multiprocessors() {
    static int count = 0;
    if (count == 0)
        check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
    return count;
}

// The size of a block, when `total` is cut into at most `blocks` blocks whose size is a multiple of `multiple`.
inline Index block_size(Index total, Index blocks, Index multiple = 1) {
    return ceil_div(ceil_div(total, std::max<Index>(1, blocks)), multiple) * multiple;
}

template <class Element> struct Matrix : Tensor<Element> {
    Index rows = 0, columns = 0;

    Matrix() = default;

    // A single row or column gets a stride of 0, so that it broadcasts.
    Matrix(Element* data, Index rows, Index columns, Index row_stride, Index column_stride)
        : Tensor<Element>{data, rows == 1 ? 0 : row_stride, columns == 1 ? 0 : column_stride, 1, 0}, rows(rows),
          columns(columns) {}

    Matrix T() const { return {this->data, columns, rows, this->column_stride, this->row_stride}; }

    Matrix cut_rows(Index first, Index count, Index step = 1) const {
        return {this->data + first * this->row_stride, count, columns, step * this->row_stride, this->column_stride};
    }

    Matrix cut_columns(Index first, Index count, Index step = 1) const { return T().cut_rows(first, count, step).T(); }
};

// A pass asks for the same matrices in the same order every time, so only its first run allocates.
class Workspace {
  public:
    Workspace() = default;
    Workspace(const Workspace&) = delete;

    ~Workspace() {
        for (const Buffer& buffer : buffers_)
            cudaFree(buffer.address);
    }

    Workspace& rewound() {
        next_ = 0;
        return *this;
    }

    template <class Element> Matrix<Element> dense(Index rows, Index columns) {
        return {static_cast<Element*>(take(sizeof(Element) * rows * columns)), rows, columns, columns, 1};
    }

    // Each row starts at a multiple of 16 bytes, as the fast copies of a matmul need.
    template <class Element> Matrix<Element> matrix(Index rows, Index columns) {
        return dense<Element>(rows, columns == 1 ? 1 : ceil_div(columns, 8) * 8).cut_columns(0, columns);
    }

    // Room for `count` partial sums, which one block each writes.
    Matrix<float> partials(Index count, Index rows, Index columns) {
        Matrix<float> first = dense<float>(count * rows, columns).cut_rows(0, rows);
        first.partials = count, first.partial_stride = rows * columns;
        return first;
    }

  private:
    struct Buffer {
        void* address = nullptr;
        std::size_t bytes = 0;
    };

    void* take(std::size_t bytes) {
        if (next_ == buffers_.size())
            buffers_.emplace_back();
        Buffer& buffer = buffers_[next_++];
        if (buffer.bytes < bytes) {
            check(cudaFree(buffer.address));
            check(cudaMalloc(&buffer.address, buffer.bytes = bytes));
        }
        return buffer.address;
    }

    std::vector<Buffer> buffers_;
    std::size_t next_ = 0;
};

// Copies a dense matrix to the host, after the kernels that have been launched.
inline std::vector<float> download(const Matrix<float>& m) {
    std::vector<float> values(m.rows * m.columns);
    check(cudaMemcpy(values.data(), m.data, sizeof(float) * values.size(), cudaMemcpyDeviceToHost));
    return values;
}

struct Inputs {
    const Matrix<Operand>* parameters;
    Matrix<Operand> x;
    Matrix<float> y;
    const DropoutKey* keys;
};
