// The kernels that every network shares.
#include "cuda/groups.cuh"
#include "cuda/product.cuh"

// A kernel's name gives the layouts of a and b (row-major or column-major), and the width of its blocks.
#define PRODUCT_KERNEL(name, a_row_major, b_row_major, columns)                                                        \
    extern "C" __global__ void __launch_bounds__(kProductThreads)                                                      \
        name(const __grid_constant__ Product<Operand, Operand> p) {                                                    \
        product_block<a_row_major, b_row_major, columns>(p);                                                           \
    }

PRODUCT_KERNEL(product_row_row_128, true, true, 128)
PRODUCT_KERNEL(product_row_column_128, true, false, 128)
PRODUCT_KERNEL(product_column_row_128, false, true, 128)
PRODUCT_KERNEL(product_column_column_128, false, false, 128)
PRODUCT_KERNEL(product_row_row_32, true, true, 32)
PRODUCT_KERNEL(product_row_column_32, true, false, 32)
PRODUCT_KERNEL(product_column_row_32, false, true, 32)
PRODUCT_KERNEL(product_column_column_32, false, false, 32)
