// Variant 7: out = FC2([σ(FC1 x), FC1(σ x)])
// x is [batch, n], with one sample in each row. In the code, dw is the gradient of the loss by w.
// The program checks CpuModel by finite differences and GpuModel against CpuModel. Then it trains GpuModel, and times
// both of its passes. The tensor cores multiply in fp16, so its losses differ a little from those of nn.py and nn.cpp.
//     nvcc -O2 nn_tensor.cu -lcublas
//     ./a.out --batch 256 --n 1024 --epochs 5

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>
#include <mma.h>
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "Tensor cores need capability 7.0 or later. Add -std=c++17 -arch=native to the nvcc command."
#endif

// ---- Matrices and loops ---------------------------------------------------------------------------------------------
// A matrix, stored row by row. Real is float, except in the check by finite differences, which needs double.
template <class Real> struct Matrix {
    const char* name;
    int rows, columns;
    std::vector<Real> data = std::vector<Real>(std::size_t(rows) * columns);
    Real& operator()(int i, int j) { return data[std::size_t(i) * columns + j]; }
};

int threads = int(std::max(1u, std::thread::hardware_concurrency())); // --threads sets it

// Shares the indices 0 .. count - 1 among threads, and calls work(first, end) in each. One index costs about `cost`
// operations, and a thread's start 50,000. The square root minimises the time, count * cost / parts + 50,000 * parts.
void parallel_for(int count, double cost, const std::function<void(int, int)>& work) {
    const int parts = int(std::clamp<double>(std::sqrt(count * cost / 50000), 1, std::min(threads, count)));
    if (parts == 1) return work(0, count);
    const auto start = [&](std::int64_t part) { return int(count * part / parts); };
    std::vector<std::thread> workers; // the caller only waits, since a new thread may be queued on the caller's core
    for (int part = 0; part < parts; ++part) workers.emplace_back(work, start(part), start(part + 1));
    for (std::thread& worker : workers) worker.join();
}

// out(i, j) = element(i, j)
template <class Real, class F> void fill(Matrix<Real>& out, F element) {
    parallel_for(out.rows, out.columns, [&](int first, int end) {
        for (int i = first; i < end; ++i)
            for (int j = 0; j < out.columns; ++j) out(i, j) = element(i, j);
    });
}

// out[i] = term(i, 0) + ... + term(i, columns - 1). The 16 running sums fill two vector registers.
template <class Real, class F> void row_sum(Matrix<Real>& out, int columns, F term) {
    parallel_for(int(out.data.size()), columns / 8.0, [&](int first, int end) { // a vector holds 8 floats
        for (int i = first; i < end; ++i) {
            Real s[16] = {};
            for (int j = 0; j + 16 <= columns; j += 16)
                for (int k = 0; k < 16; ++k) s[k] += term(i, j + k);
            for (int k = 0; k < 8; ++k) s[k] += s[k + 8];
            for (int j = columns - columns % 16; j < columns; ++j) s[0] += term(i, j);
            out.data[i] = (s[0] + s[4]) + (s[1] + s[5]) + (s[2] + s[6]) + (s[3] + s[7]);
        }
    });
}

// out[j] = term(0, j) + ... + term(rows - 1, j)
template <class Real, class F> void column_sum(Matrix<Real>& out, int rows, F term) {
    parallel_for(int(out.data.size()), rows / 4.0, [&](int first, int end) { // a vector holds 4 doubles
        std::vector<double> sums(end - first); // a sum over a large batch would lose digits in float
        for (int i = 0; i < rows; ++i)
            for (int j = first; j < end; ++j) sums[j - first] += term(i, j);
        for (int j = first; j < end; ++j) out.data[j] = Real(sums[j - first]);
    });
}

enum Layout { AsIs, Transposed };
template <Layout L, class Real> Real at(Matrix<Real>& m, int i, int j) { return L == AsIs ? m(i, j) : m(j, i); }
constexpr int kHeight = 128, kWidth = 32; // a block of this size fits in the L1 cache
constexpr int kBand = 256;                // this many rows of a, kHeight numbers from each, fit in the L2 cache

// Adds one block's share to rows first .. end - 1 of c. The block of b starts at (k0, j0), and zeros pad its copy.
// Four rows and four terms at a time keep the CPU's vector units busy.
template <Layout A, Layout B, class Real>
void add_block(Matrix<Real>& a, Matrix<Real>& b, Matrix<Real>& c, int first, int end, int k0, int j0, int depth) {
    const int height = std::min(kHeight, depth - k0), width = std::min(kWidth, c.columns - j0);
    Real block[kHeight][kWidth] = {};
    for (int k = 0; k < height; ++k)
        for (int j = 0; j < width; ++j) block[k][j] = at<B>(b, k0 + k, j0 + j);
    for (int i0 = first; i0 < end; i0 += 4) {
        Real sums[4][kWidth] = {};
        for (int k = 0; k < height; k += 4)
            for (int i = 0; i < 4; ++i) {
                const auto of_a = [&](int t) { return t < height ? at<A>(a, std::min(i0 + i, end - 1), k0 + t) : 0; };
                const Real a0 = of_a(k), a1 = of_a(k + 1), a2 = of_a(k + 2), a3 = of_a(k + 3);
                for (int j = 0; j < kWidth; ++j)
                    sums[i][j] += a0 * block[k][j] + a1 * block[k + 1][j] + a2 * block[k + 2][j] + a3 * block[k + 3][j];
            }
        for (int i = 0; i < std::min(4, end - i0); ++i)
            for (int j = 0; j < width; ++j) c(i0 + i, j0 + j) += sums[i][j];
    }
}

// c = a b. As in BLAS, either factor may be transposed.
template <Layout A, Layout B, class Real> void sgemm(Matrix<Real>& a, Matrix<Real>& b, Matrix<Real>& c) {
    const int depth = A == AsIs ? a.columns : a.rows;
    std::fill(c.data.begin(), c.data.end(), Real(0));
    parallel_for(c.rows, depth * (1.0 + c.columns / 32), [&](int first, int end) { // 32 products count as one operation
        for (int top = first; top < end; top += kBand)
            for (int k0 = 0; k0 < depth; k0 += kHeight)
                for (int j0 = 0; j0 < c.columns; j0 += kWidth)
                    add_block<A, B>(a, b, c, top, std::min(top + kBand, end), k0, j0, depth);
    });
}

template <class Real> __host__ __device__ Real sigmoid(Real z) { return 1 / (1 + std::exp(-z)); }

// A random number in [0, 1), as in nn.py: a hash of its four coordinates. The constants are those of lowbias32.
enum Stream { kWeights = 1, kInputs = 2, kDirections = 3 };
float uniform(int stream, int number, int i, int j) {
    std::uint32_t word = 0;
    for (int part : {stream, number, i, j}) {
        word += part;
        word = (word ^ (word >> 16)) * 0x7FEB352Du;
        word = (word ^ (word >> 15)) * 0x846CA68Bu;
        word ^= word >> 16;
    }
    return float(word >> 8) / (1 << 24); // a float holds 24 bits
}

// ---- The network on the CPU -----------------------------------------------------------------------------------------
struct Sizes {
    int batch, n;
    int hidden = n / 8;
};

template <class Real> struct CpuModel : Sizes {
    Matrix<Real> x{"x", batch, n}, y{"y", batch, 1}, w1{"w1", n, hidden}, b1{"b1", 1, hidden}, w2{"w2", 2 * hidden, 1},
                 b2{"b2", 1, 1};
    Matrix<Real> dw1{"dw1", n, hidden}, db1{"db1", 1, hidden}, dw2{"dw2", 2 * hidden, 1}, db2{"db2", 1, 1};
    Matrix<Real> s{"s", batch, n}, w1_v{"w1_v", n, 1}, q{"q", batch, 1}, x_w1{"x_w1", batch, hidden},
                 h{"h", batch, hidden}, h_u{"h_u", batch, 1}, b1_v{"b1_v", 1, 1}, error{"error", batch, 1},
                 loss{"loss", 1, 1};
    Matrix<Real> dout{"dout", batch, 1}, dz{"dz", batch, hidden}, t{"t", n, 1}, r{"r", n, hidden},
                 x_T_dz{"x_T_dz", n, hidden}, total_dz{"total_dz", 1, hidden}, du{"du", hidden, 1},
                 t_T_w1{"t_T_w1", 1, hidden};
    struct Parameter { Matrix<Real> &value, &gradient; int fan_in; }; // fan_in: the inputs that its layer sums
    std::vector<Parameter> parameters{{w1, dw1, n}, {b1, db1, n}, {w2, dw2, 2 * hidden}, {b2, db2, 2 * hidden}};

    // The parameters start with a variance of 1 / fan_in. A uniform number in [-1, 1) has a variance of 1 / 3.
    explicit CpuModel(const Sizes& sizes) : Sizes(sizes) {
        for (int k = 0; k < int(parameters.size()); ++k) {
            const float limit = float(std::sqrt(3.0 / parameters[k].fan_in));
            fill(parameters[k].value, [&](int i, int j) { return limit * (2 * uniform(kWeights, k, i, j) - 1); });
        }
    }

    // The target is a simple function of x, so there is something to learn.
    void draw_batch(int number) {
        fill(x, [&](int i, int j) { return 2 * uniform(kInputs, number, i, j) - 1; });
        fill(y, [&](int i, int j) { return (1 + x(i, j % x.columns)) / 2; });
    }

    Real forward() {
        // u = w2[:hidden]; v = w2[hidden:]
        fill(s, [&](int i, int j) { return sigmoid(x(i, j)); });                 // s = sigmoid(x)
        // q = s @ (w1 @ v)
        row_sum(w1_v, hidden, [&](int i, int j) { return w1(i, j) * w2(hidden + j, 0); });
        row_sum(q, n, [&](int i, int j) { return s(i, j) * w1_v(j, 0); });
        // h = sigmoid(x @ w1 + b1)
        sgemm<AsIs, AsIs>(x, w1, x_w1);
        fill(h, [&](int i, int j) { return sigmoid(x_w1(i, j) + b1(0, j)); });
        // error = h @ u + b1 @ v + q + b2 - y
        row_sum(h_u, hidden, [&](int i, int j) { return h(i, j) * w2(j, 0); });
        row_sum(b1_v, hidden, [&](int, int j) { return b1(0, j) * w2(hidden + j, 0); });
        fill(error, [&](int i, int) { return h_u(i, 0) + b1_v(0, 0) + q(i, 0) + b2(0, 0) - y(i, 0); });
        // loss = column_sum(error * error / batch)
        column_sum(loss, batch, [&](int i, int) { return error(i, 0) * error(i, 0) / batch; });
        return loss(0, 0);
    }

    void backward() {
        fill(dout, [&](int i, int) { return 2.0f / batch * error(i, 0); });      // dout = 2 / batch * error
        // dz = dout @ u.T * h * (1 - h)
        fill(dz, [&](int i, int j) { return dout(i, 0) * w2(j, 0) * h(i, j) * (1 - h(i, j)); });
        column_sum(db2, batch, [&](int i, int) { return dout(i, 0); });          // db2 = column_sum(dout)
        column_sum(t, batch, [&](int i, int j) { return s(i, j) * dout(i, 0); }); // t = s.T @ dout
        fill(r, [&](int i, int j) { return t(i, 0) * w2(hidden + j, 0); });      // r = t @ v.T
        // dw1 = x.T @ dz + r
        sgemm<Transposed, AsIs>(x, dz, x_T_dz);
        fill(dw1, [&](int i, int j) { return x_T_dz(i, j) + r(i, j); });
        // db1 = column_sum(dz) + db2 * v.T
        column_sum(total_dz, batch, [&](int i, int j) { return dz(i, j); });
        fill(db1, [&](int, int j) { return total_dz(0, j) + db2(0, 0) * w2(hidden + j, 0); });
        column_sum(du, batch, [&](int i, int j) { return h(i, j) * dout(i, 0); }); // du = h.T @ dout
        // dv = (t.T @ w1 + db2 * b1).T; dw2 = stack(du, dv)
        column_sum(t_T_w1, n, [&](int i, int j) { return t(i, 0) * w1(i, j); });
        fill(dw2, [&](int i, int) {
            return i < hidden ? du(i, 0) : t_T_w1(0, i - hidden) + db2(0, 0) * b1(0, i - hidden);
        });
    }
};

template <class Real> double norm(const std::vector<Real>& values) {
    double squares = 0;
    for (double value : values) squares += value * value;
    return std::sqrt(squares);
}

bool all_agree = true;
void judge(const char* name, double error, double bound) {
    std::printf("  %s: error %.1e, bound %.0e%s\n", name, error, bound, error <= bound ? "" : "  MISMATCH");
    all_agree &= error <= bound; // NaN does not pass
}

// Along a random direction d, the slope of the loss must be the dot product of the gradient with d. A step across a
// kink, as in ReLU, spoils the slope, so three steps are tried. A wrong gradient disagrees at all of them.
void check_by_differences(Sizes sizes) {
    constexpr double kBound = 1e-5;          // the network's constants are floats, exact to 1e-7
    sizes.batch = std::min(sizes.batch, 37); // a few rows keep the check quick
    CpuModel<double> model(sizes);
    model.draw_batch(0);
    const double loss = model.forward();
    model.backward();
    std::printf("Gradients against finite differences, in double\n");
    for (auto& p : model.parameters) {
        Matrix<double> start = p.value, d = p.value;
        fill(d, [&](int i, int j) { return 2 * uniform(kDirections, 0, i, j) - 1; });
        const auto loss_at = [&](double step) {
            fill(p.value, [&](int i, int j) { return start(i, j) + step * d(i, j); });
            return model.forward();
        };
        double slope = std::inner_product(d.data.begin(), d.data.end(), p.gradient.data.begin(), 0.0), error = INFINITY;
        const double size = norm(p.gradient.data) + 1e-4 * std::abs(loss); // not 0, even if the gradient is
        for (double h = 1e-5; h > 1e-10 && error > kBound; h /= 100)
            error = std::min(error, std::abs((loss_at(h) - loss_at(-h)) / (2 * h) - slope) / size);
        p.value = start;
        judge(p.gradient.name, error, kBound);
    }
}

// ---- Matrices and loops on the GPU ----------------------------------------------------------------------------------
constexpr int kWarp = 32, kThreads = 512; // threads in a warp, and in a block of the simple kernels
int multiprocessors;                      // of this GPU

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// The GPU's memory, which lasts until the program ends. It starts as NaN, so a number that nothing computed shows.
template <class T> T* new_array(double count) {
    if (count > INT32_MAX) throw std::bad_alloc(); // the kernels' indices are ints
    void* address;
    check(cudaMalloc(&address, std::size_t(count) * sizeof(T)));
    check(cudaMemset(address, 0xFF, std::size_t(count) * sizeof(T)));
    return static_cast<T*>(address);
}

template <class Kernel, class... Arguments> void start(Kernel kernel, Arguments... arguments) {
    kernel<<<4 * multiprocessors, kThreads>>>(arguments...); // a multiprocessor holds at most four blocks
    check(cudaGetLastError());
}

// The twin of a matrix of CpuModel. Kernels take it by value, since it only points to the GPU's memory.
struct GpuMatrix {
    Matrix<float>* twin;
    int rows = twin->rows, columns = twin->columns, size = int(twin->data.size());
    float* data = new_array<float>(double(rows) * columns);
    __device__ float& operator()(int i, int j) const { return data[i * columns + j]; }
};

void upload(GpuMatrix m) { check(cudaMemcpy(m.data, m.twin->data.data(), m.size * sizeof(float), cudaMemcpyDefault)); }
std::vector<float> download(GpuMatrix m) {
    std::vector<float> values(m.size);
    check(cudaMemcpy(values.data(), m.data, m.size * sizeof(float), cudaMemcpyDefault));
    return values;
}

// Rounding errors grow from layer to layer, so no one bound suits every network. Therefore each matrix is compared
// alone, and then replaced by its twin. If its terms cancel, its error is taken relative to `least`.
bool is_checking = false;
void compare(GpuMatrix m, double least) {
    std::vector<float> errors = download(m);
    for (int k = 0; k < m.size; ++k) errors[k] -= m.twin->data[k];
    const double error = norm(errors) / std::max({norm(m.twin->data), least, 1e-30});
    judge(m.twin->name, error, 3e-3); // each of two factors is rounded to fp16, by up to 5e-4
    upload(m);
}

// The loops of the CPU again. Each thread starts at its own number, and steps by the number of threads.
__device__ unsigned thread_number() { return blockIdx.x * kThreads + threadIdx.x; }
__device__ unsigned thread_count() { return gridDim.x * kThreads; }

template <class F> __device__ void fill(GpuMatrix out, F element) {
    for (unsigned k = thread_number(); k < unsigned(out.size); k += thread_count())
        out.data[k] = element(k / out.columns, k % out.columns);
}

// A warp takes a row. Its threads then combine their results in pairs, at distances 16, 8, 4, 2 and 1.
template <class F> __device__ void row_sum(GpuMatrix out, int columns, F term) {
    for (int i = thread_number() / kWarp; i < out.size; i += thread_count() / kWarp) {
        float result = 0;
        for (int j = threadIdx.x % kWarp; j < columns; j += kWarp) result += term(i, j);
        for (int gap = kWarp / 2; gap > 0; gap /= 2) result += __shfl_xor_sync(~0u, result, gap);
        if (threadIdx.x % kWarp == 0) out.data[i] = result;
    }
}

template <class F> __device__ void column_sum(GpuMatrix out, int rows, F term) { // here a warp takes a column
    row_sum(out, rows, [&](int j, int i) { return term(i, j); });
}

__global__ void descend(GpuMatrix w, GpuMatrix dw, float lr) {
    fill(w, [&](int i, int j) { return w(i, j) - lr * dw(i, j); });
}

// ---- Matrix multiplication on tensor cores --------------------------------------------------------------------------
constexpr int kFragment = 16; // one WMMA call multiplies two 16 x 16 fragments
constexpr int kTile = 128;    // a block computes a 128 x 128 tile of the product
constexpr int kWarpTile = 64; // its 4 warps stand 2 x 2, and each keeps 64 x 64 sums in registers
constexpr int kDepth = 64;    // this many terms of each sum are in shared memory at a time
constexpr int kVector = 8;    // a thread copies 8 numbers in fp16 at once, which is 16 bytes
int tiles(int size) { return (size + kTile - 1) / kTile; }
using namespace nvcuda::wmma;
template <Layout L> using Order = std::conditional_t<L == AsIs, row_major, col_major>;

// A scaled copy of a matrix in fp16. Zeros pad it to whole tiles, so the product takes any size with no test of edges.
struct HalfMatrix {
    GpuMatrix source;
    int rows = tiles(source.rows) * kTile, columns = tiles(source.columns) * kTile;
    __half* data = new_array<__half>(double(rows) * columns);
    float* largest = new_array<float>(1); // the largest magnitude in the source

    // The loss scale. fp16 ends at 65,504 and loses digits below 6e-5, where gradients often lie. No one scale suits
    // every layer, so each matrix has its own: the power of two that brings its largest number to 2^14 .. 2^15.
    __device__ float scale() const {
        int exponent;
        frexpf(fmaxf(*largest, 1e-30f), &exponent); // with less than 1e-30, the scale would overflow
        return ldexpf(1.0f, 15 - exponent);
    }
};

__global__ void find_largest(HalfMatrix m) {
    float largest = 0;
    for (unsigned k = thread_number(); k < unsigned(m.source.size); k += thread_count())
        largest = fmaxf(largest, fabsf(m.source.data[k]));
    for (int gap = kWarp / 2; gap > 0; gap /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, gap));
    if (threadIdx.x % kWarp == 0 && largest > *m.largest)
        atomicMax(reinterpret_cast<int*>(m.largest), __float_as_int(largest)); // their bits order as the floats do
}

__global__ void round_to_half(HalfMatrix m) {
    const float scale = m.scale();
    for (unsigned k = thread_number(); k < unsigned(m.rows * m.columns); k += thread_count()) {
        const int i = k / m.columns, j = k % m.columns;
        m.data[k] = __float2half(i < m.source.rows && j < m.source.columns ? scale * m.source(i, j) : 0.0f);
    }
}

HalfMatrix half_of(GpuMatrix m) { // returns the copy as it was last rounded
    static std::map<float*, HalfMatrix> copies;
    return copies.count(m.data) ? copies.at(m.data) : copies.emplace(m.data, HalfMatrix{m}).first->second;
}

HalfMatrix to_half(GpuMatrix m) {
    check(cudaMemsetAsync(half_of(m).largest, 0, sizeof(float)));
    start(find_largest, half_of(m));
    start(round_to_half, half_of(m));
    return half_of(m);
}

// A tile of a factor in shared memory, Rows x Columns as the product sees it. A transposed factor is copied as it lies,
// and its fragments are read by columns. Each row is one vector longer, so that rows start in different memory banks.
template <Layout L, int Rows, int Columns> struct alignas(32) SharedTile {
    static constexpr int kLines = L == AsIs ? Rows : Columns, kLength = Rows * Columns / kLines;
    static constexpr int kPitch = kLength + kVector;
    __half data[kLines][kPitch];
    __device__ const __half* at(int i, int j) const { return L == AsIs ? &data[i][j] : &data[j][i]; }

    __device__ void load(const HalfMatrix& m, int top, int left) {
        const __half* corner = m.data + (L == AsIs ? top * m.columns + left : left * m.columns + top);
        constexpr int kAcross = kLength / kVector, kDown = 4 * kWarp / kAcross; // threads across, and down
        const int i = threadIdx.x / kAcross, j = threadIdx.x % kAcross * kVector;
        for (int k = 0; k < kLines; k += kDown)
            reinterpret_cast<int4&>(data[k + i][j]) = reinterpret_cast<const int4&>(corner[(k + i) * m.columns + j]);
    }
};

// Block (x, y) computes one tile of a b, with sums in fp32. A product of few tiles would leave the GPU idle, so the
// gridDim.z blocks of a tile share the terms of its sums (split-K), and each stores its own part.
template <Layout A, Layout B>
__global__ void __launch_bounds__(4 * kWarp) wmma_kernel(HalfMatrix a, HalfMatrix b, float* parts) {
    __shared__ SharedTile<A, kTile, kDepth> a_tile;
    __shared__ SharedTile<B, kDepth, kTile> b_tile;
    constexpr int kSide = kWarpTile / kFragment; // a warp has kSide x kSide fragments of sums
    const int depth = A == AsIs ? a.columns : a.rows, top = blockIdx.y * kTile, left = blockIdx.x * kTile;
    const int warp = threadIdx.x / kWarp, warp_top = warp / 2 * kWarpTile, warp_left = warp % 2 * kWarpTile;

    fragment<accumulator, kFragment, kFragment, kFragment, float> sums[kSide][kSide];
    for (int i = 0; i < kSide; ++i)
        for (int j = 0; j < kSide; ++j) fill_fragment(sums[i][j], 0.0f);

    for (int k0 = blockIdx.z * kDepth; k0 < depth; k0 += gridDim.z * kDepth) {
        a_tile.load(a, top, k0);
        b_tile.load(b, k0, left);
        __syncthreads(); // both tiles are whole
#pragma unroll
        for (int k = 0; k < kDepth; k += kFragment) {
            fragment<matrix_a, kFragment, kFragment, kFragment, __half, Order<A>> a_part[kSide];
            fragment<matrix_b, kFragment, kFragment, kFragment, __half, Order<B>> b_part[kSide];
            for (int i = 0; i < kSide; ++i) {
                load_matrix_sync(a_part[i], a_tile.at(warp_top + i * kFragment, k), a_tile.kPitch);
                load_matrix_sync(b_part[i], b_tile.at(k, warp_left + i * kFragment), b_tile.kPitch);
            }
            for (int i = 0; i < kSide; ++i)
                for (int j = 0; j < kSide; ++j) mma_sync(sums[i][j], a_part[i], b_part[j], sums[i][j]);
        }
        __syncthreads(); // no warp reads the tiles any more
    }

    const int rows = gridDim.y * kTile, columns = gridDim.x * kTile;
    float* corner = parts + (std::size_t(blockIdx.z) * rows + top + warp_top) * columns + left + warp_left;
    for (int i = 0; i < kSide; ++i)
        for (int j = 0; j < kSide; ++j)
            store_matrix_sync(corner + (i * columns + j) * kFragment, sums[i][j], columns, mem_row_major);
}

// Adds up the parts, leaves out the padding, and undoes the scales.
__global__ void add_parts(GpuMatrix c, HalfMatrix a, HalfMatrix b, const float* parts, dim3 grid) {
    const float a_unit = 1 / a.scale(), b_unit = 1 / b.scale();
    const std::size_t rows = grid.y * kTile, columns = grid.x * kTile;
    fill(c, [&](int i, int j) {
        float sum = 0;
        for (unsigned part = 0; part < grid.z; ++part) sum += parts[(part * rows + i) * columns + j];
        return sum * a_unit * b_unit;
    });
}

// c = a b, as sgemm computes it on the CPU. The sums are split until a multiprocessor has two blocks.
template <Layout A, Layout B> void tensor_gemm(HalfMatrix a, HalfMatrix b, GpuMatrix c) {
    const int depth = A == AsIs ? a.source.columns : a.source.rows, down = tiles(c.rows), across = tiles(c.columns);
    const dim3 grid(across, down, std::clamp(2 * multiprocessors / (down * across), 1, tiles(depth)));
    static std::map<float*, float*> parts; // each product has memory of its own for them
    if (!parts[c.data]) parts[c.data] = new_array<float>(double(grid.z) * down * across * kTile * kTile);
    wmma_kernel<A, B><<<grid, 4 * kWarp>>>(a, b, parts[c.data]);
    start(add_parts, c, a, b, parts[c.data], grid);
    // The product of two random matrices with the same norms would have this norm.
    if (is_checking) compare(c, norm(download(a.source)) * norm(download(b.source)) / std::sqrt(depth));
}

// ---- The network on the GPU -----------------------------------------------------------------------------------------
// The matrices on the GPU, and the same loops as in CpuModel. loop_kernel, below, makes a kernel of each loop.
struct Net : Sizes {
    CpuModel<float>& cpu;
    GpuMatrix x{&cpu.x}, y{&cpu.y}, w1{&cpu.w1}, b1{&cpu.b1}, w2{&cpu.w2}, b2{&cpu.b2}, dw1{&cpu.dw1}, db1{&cpu.db1},
              dw2{&cpu.dw2}, db2{&cpu.db2}, s{&cpu.s}, w1_v{&cpu.w1_v}, q{&cpu.q}, x_w1{&cpu.x_w1}, h{&cpu.h},
              h_u{&cpu.h_u}, b1_v{&cpu.b1_v}, error{&cpu.error}, loss{&cpu.loss}, dout{&cpu.dout}, dz{&cpu.dz},
              t{&cpu.t}, r{&cpu.r}, x_T_dz{&cpu.x_T_dz}, total_dz{&cpu.total_dz}, du{&cpu.du}, t_T_w1{&cpu.t_T_w1};

    __device__ void make_s() { fill(s, [&](int i, int j) { return sigmoid(x(i, j)); }); }
    __device__ void make_w1_v() { row_sum(w1_v, hidden, [&](int i, int j) { return w1(i, j) * w2(hidden + j, 0); }); }
    __device__ void make_q() { row_sum(q, n, [&](int i, int j) { return s(i, j) * w1_v(j, 0); }); }
    __device__ void make_h() { fill(h, [&](int i, int j) { return sigmoid(x_w1(i, j) + b1(0, j)); }); }
    __device__ void make_h_u() { row_sum(h_u, hidden, [&](int i, int j) { return h(i, j) * w2(j, 0); }); }
    __device__ void make_b1_v() { row_sum(b1_v, hidden, [&](int, int j) { return b1(0, j) * w2(hidden + j, 0); }); }
    __device__ void make_error() {
        fill(error, [&](int i, int) { return h_u(i, 0) + b1_v(0, 0) + q(i, 0) + b2(0, 0) - y(i, 0); });
    }
    __device__ void make_loss() {
        column_sum(loss, batch, [&](int i, int) { return error(i, 0) * error(i, 0) / batch; });
    }
    __device__ void make_dout() { fill(dout, [&](int i, int) { return 2.0f / batch * error(i, 0); }); }
    __device__ void make_dz() {
        fill(dz, [&](int i, int j) { return dout(i, 0) * w2(j, 0) * h(i, j) * (1 - h(i, j)); });
    }
    __device__ void make_db2() { column_sum(db2, batch, [&](int i, int) { return dout(i, 0); }); }
    __device__ void make_t() { column_sum(t, batch, [&](int i, int j) { return s(i, j) * dout(i, 0); }); }
    __device__ void make_r() { fill(r, [&](int i, int j) { return t(i, 0) * w2(hidden + j, 0); }); }
    __device__ void make_dw1() { fill(dw1, [&](int i, int j) { return x_T_dz(i, j) + r(i, j); }); }
    __device__ void make_total_dz() { column_sum(total_dz, batch, [&](int i, int j) { return dz(i, j); }); }
    __device__ void make_db1() {
        fill(db1, [&](int, int j) { return total_dz(0, j) + db2(0, 0) * w2(hidden + j, 0); });
    }
    __device__ void make_du() { column_sum(du, batch, [&](int i, int j) { return h(i, j) * dout(i, 0); }); }
    __device__ void make_t_T_w1() { column_sum(t_T_w1, n, [&](int i, int j) { return t(i, 0) * w1(i, j); }); }
    __device__ void make_dw2() {
        fill(dw2, [&](int i, int) {
            return i < hidden ? du(i, 0) : t_T_w1(0, i - hidden) + db2(0, 0) * b1(0, i - hidden);
        });
    }
};

template <void (Net::*Loop)()> __global__ void loop_kernel(Net net) { (net.*Loop)(); }

struct GpuModel : Net {
    std::vector<GpuMatrix> inputs{x, y};
    std::vector<std::pair<GpuMatrix, GpuMatrix>> parameters{{w1, dw1}, {b1, db1}, {w2, dw2}, {b2, db2}};

    explicit GpuModel(CpuModel<float>& on_cpu) : Net{on_cpu, on_cpu} { for (auto& p : parameters) upload(p.first); }

    // Runs the loop that computes `out`. If its terms cancel, the error is divided by 1/100 of an operand's norm.
    template <void (Net::*Loop)()> void launch(GpuMatrix out, std::initializer_list<GpuMatrix> operands) {
        start(loop_kernel<Loop>, Net(*this));
        if (!is_checking) return;
        double least = operands.size() ? INFINITY : 0;
        for (GpuMatrix m : operands) least = std::min(least, norm(m.twin->data) / 100);
        compare(out, least);
    }

    float forward() {
        launch<&Net::make_s>(s, {x});
        launch<&Net::make_w1_v>(w1_v, {w1, w2});
        launch<&Net::make_q>(q, {s, w1_v});
        tensor_gemm<AsIs, AsIs>(to_half(x), to_half(w1), x_w1);
        launch<&Net::make_h>(h, {x_w1, b1});
        launch<&Net::make_h_u>(h_u, {h, w2});
        launch<&Net::make_b1_v>(b1_v, {b1, w2});
        launch<&Net::make_error>(error, {h_u, b1_v, q, b2, y});
        launch<&Net::make_loss>(loss, {error});
        return download(loss)[0];
    }

    void backward() {
        launch<&Net::make_dout>(dout, {error});
        launch<&Net::make_dz>(dz, {dout, w2, h});
        launch<&Net::make_db2>(db2, {dout});
        launch<&Net::make_t>(t, {s, dout});
        launch<&Net::make_r>(r, {t, w2});
        tensor_gemm<Transposed, AsIs>(half_of(x), to_half(dz), x_T_dz);
        launch<&Net::make_dw1>(dw1, {x_T_dz, r});
        launch<&Net::make_total_dz>(total_dz, {dz});
        launch<&Net::make_db1>(db1, {total_dz, db2, w2});
        launch<&Net::make_du>(du, {h, dout});
        launch<&Net::make_t_T_w1>(t_T_w1, {t, w1});
        launch<&Net::make_dw2>(dw2, {du, t_T_w1, db2, b1});
        check(cudaDeviceSynchronize()); // a launch returns at once, so a timing must wait here
    }

    void update(float lr) { for (auto& p : parameters) start(descend, p.first, p.second, lr); }

    void draw_batch(int number) {
        cpu.draw_batch(number);
        for (GpuMatrix m : inputs) upload(m);
    }
};

void check_against_cpu(GpuModel& gpu) {
    std::printf("The GPU against the CPU, line by line, with x of %d x %d\n", gpu.x.rows, gpu.x.columns);
    gpu.draw_batch(0);
    gpu.cpu.forward();
    gpu.cpu.backward();
    is_checking = true;
    gpu.forward();
    gpu.backward();
    is_checking = false;
}

// ---- Training and timing --------------------------------------------------------------------------------------------
constexpr int kBatches = 10; // in an epoch, and in the timing

// Stochastic gradient descent. Returns false if it diverges, that is, if it doubles the untrained loss.
bool train(GpuModel& model, int epochs, float lr) {
    std::printf("Training with --lr %.3g\n", lr);
    double first = 0, mean = 0;
    for (int k = 0; k < kBatches; ++k) { model.draw_batch(k); first += model.forward() / kBatches; }
    for (int epoch = 0; epoch < epochs; ++epoch) {
        mean = 0;
        for (int number = 0; number < kBatches; ++number) {
            model.draw_batch(number);
            mean += model.forward() / kBatches;
            model.backward();
            model.update(lr);
        }
        std::printf("  epoch %d: loss %.5g\n", epoch + 1, mean);
    }
    return std::isfinite(mean) && mean <= first + std::abs(first);
}

// Returns kBatches times of each pass in milliseconds. The rounds of the first 50 ms only warm up.
std::map<std::string, std::vector<double>> time_passes(GpuModel& model) {
    using namespace std::chrono;
    const auto now = [] { return duration<double, std::milli>(steady_clock::now().time_since_epoch()).count(); };
    std::map<std::string, std::vector<double>> times;
    for (const double warm = now() + 50; times["forward"].size() < kBatches;) {
        const double start = now();
        model.forward();
        const double middle = now();
        model.backward();
        times["backward"].push_back(now() - middle);
        times["forward"].push_back(middle - start);
        if (start < warm) times.clear();
    }
    return times;
}

// --case DIR: takes the data and the parameters from files of float32, and leaves the results and the times there.
void run_case(CpuModel<float>& cpu, const std::string& folder) {
    std::vector<Matrix<float>*> inputs{&cpu.x, &cpu.y}, outputs{&cpu.loss};
    for (auto& p : cpu.parameters) inputs.push_back(&p.value);
    for (auto& p : cpu.parameters) outputs.push_back(&p.gradient);
    for (Matrix<float>* m : inputs) {
        std::ifstream file(folder + m->name + ".bin", std::ios::binary);
        if (!file.read(reinterpret_cast<char*>(m->data.data()), m->data.size() * sizeof(float)) || file.peek() != EOF)
            throw std::invalid_argument(folder + m->name + ".bin is missing, or has another size");
    }
    GpuModel model(cpu);
    for (GpuMatrix m : model.inputs) upload(m);
    std::ofstream text(folder + "times.txt");
    text << "device gpu\nprecision fp16\n";
    for (const auto& [pass, times] : time_passes(model))
        for (double time : times) text << pass << ' ' << time << '\n';
    cpu.loss.data = download(model.loss);
    for (auto& p : model.parameters) p.second.twin->data = download(p.second);
    for (Matrix<float>* m : outputs) {
        std::ofstream file(folder + m->name + ".bin", std::ios::binary);
        if (!file.write(reinterpret_cast<char*>(m->data.data()), m->data.size() * sizeof(float)).flush())
            throw std::runtime_error(folder + m->name + ".bin cannot be written");
    }
}

int run(std::map<std::string, std::string> options) {
    const auto number = [&](const std::string& flag, bool is_whole = true) {
        char* end;
        const double value = std::strtod(options[flag].c_str(), &end);
        if (!*end && value > 0 && (!is_whole || (value < 1e9 && value == int(value)))) return value;
        throw std::invalid_argument(flag + (is_whole ? " needs a whole number from 1" : " needs a number above 0"));
    };
    if (!options["--case"].empty()) {
        std::ifstream file(options["--case"] + "/sizes.txt");
        for (std::string name, value; file >> name >> value;) options["--" + name] = value;
    }
    const int batch = int(number("--batch")), n = int(number("--n")), epochs = int(number("--epochs"));
    if (!(n / 8 >= 1)) throw std::invalid_argument("this network needs n / 8 >= 1");
    threads = int(number("--threads"));
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    CpuModel<float> cpu(Sizes{batch, n});
    if (!options["--case"].empty()) { run_case(cpu, options["--case"] + "/"); return 0; }
    double fan_ins = 0; // the more inputs the layers sum, the smaller a safe step is; the numbers are empirical
    for (auto& p : cpu.parameters) fan_ins += p.fan_in;
    const float lr = float(options["--lr"] == "auto" ? std::min(0.01, 4 / fan_ins) : number("--lr", false));

    check_by_differences(cpu);
    CpuModel<float> small_cpu(Sizes{7, 75}); // small sizes, which fill no tile
    GpuModel small_gpu(small_cpu), model(cpu);
    for (GpuModel* each : {&small_gpu, &model}) check_against_cpu(*each);
    if (!all_agree) return 1;
    if (!train(model, epochs, lr)) throw std::runtime_error("The training diverges. Try a smaller --lr.");
    auto times = time_passes(model);
    for (const char* pass : {"forward", "backward"}) {
        std::printf("CUDA %s, ms:", pass);
        for (double time : times[pass]) std::printf(" %.4g", time);
        std::printf("  (mean %.4g)\n", std::accumulate(times[pass].begin(), times[pass].end(), 0.0) / kBatches);
    }
    return 0;
}

// The exit status is 0 if all is well, 1 if a check or the run fails, and 2 on a wrong call.
int main(int count, char** words) try {
    std::map<std::string, std::string> options{{"--batch", "256"}, {"--n", "1024"}, {"--epochs", "5"},
                                               {"--lr", "auto"}, {"--case", ""},
                                               {"--threads", std::to_string(threads)}};
    std::string usage = "The options and their defaults:";
    for (const auto& [flag, value] : options) usage += " [" + flag + " " + (value.empty() ? "DIR" : value) + "]";
    for (int k = 1; k < count; k += 2) {
        if (words[k] == std::string("--help")) { std::puts(usage.c_str()); return 0; }
        if (!options.count(words[k]) || k + 1 == count)
            throw std::invalid_argument(words[k] + (": an unknown option, or no value.\n" + usage));
        options[words[k]] = words[k + 1];
    }
    return run(options);
} catch (const std::exception& error) {
    const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error);
    std::fprintf(stderr, "%s\n", is_memory ? "These sizes do not fit in memory." : error.what());
    return dynamic_cast<const std::invalid_argument*>(&error) ? 2 : 1;
}
