// The products of the networks whose input is m groups of g columns. Each value of x meets one weight, so these are
// bound by memory and have no use for tensor cores.
#pragma once

#include "cuda/operand.cuh"

constexpr int kGroupThreads = 256;

// z[r, k] = Σ_j x[r, k g + j] w[k, j], over a grid of [B, m] and depth g. A team of neighbouring threads takes a group.
extern "C" __global__ void __launch_bounds__(kGroupThreads)
    group_dot(const __grid_constant__ Product<Operand, Operand> p) {
    const Block block = p.grid.block(blockIdx.x);
    const Index groups = p.grid.columns, g = p.grid.depth, results = block.rows.size() * groups;
    int team = 1;
    while (team < kWarp && 8 * team <= g)
        team *= 2;
    for (Index first = 0; first < results; first += kGroupThreads / team) { // the same count for all, as shuffles need
        const Index result = first + threadIdx.x / team;
        const Index row = block.rows.first + result / groups, group = result % groups;
        float sum = 0.0f;
        if (result < results) {
#pragma unroll 4
            for (Index j = threadIdx.x % team; j < g; j += team)
                sum += float(*p.a.at(row, group * g + j)) * float(*p.b.at(group, j));
        }
        for (int distance = team / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(kWholeWarp, sum, distance);
        if (result < results && threadIdx.x % team == 0)
            *p.out.at(row, group) = sum;
    }
}

// dw[k, j] = Σ_r x[r, k g + j] dz[r, k], over a grid of [m, g] and depth B. A thread takes one column of x.
extern "C" __global__ void __launch_bounds__(kGroupThreads)
    group_outer(const __grid_constant__ Product<Operand, float> p) {
    const Block block = p.grid.block(blockIdx.x);
    const Index group = block.rows.first + threadIdx.x / p.grid.block_columns;
    const Index j = block.columns.first + threadIdx.x % p.grid.block_columns;
    if (group >= block.rows.end || j >= block.columns.end)
        return;
    float sum = 0.0f;
#pragma unroll 8
    for (Index row = block.depth.first; row < block.depth.end; ++row)
        sum += float(*p.a.at(row, group * p.grid.columns + j)) * *p.b.at(row, group);
    *p.out.at(group, j, block.depth.index) = sum;
}
