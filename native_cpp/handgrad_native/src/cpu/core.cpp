// The kernels that every network shares, and the loop that runs a program.
#include "cpu/groups.hpp"
#include "cpu/pool.hpp"
#include "cpu/product.hpp"

using Arguments = Product<float, float>;

struct Call {
    void (*kernel)(const void* arguments, Threads& threads);
    const void* arguments;
};

struct Runner {
    Pool pool;
    std::mutex one_program;
};

template <void kRunBlock(const Arguments&, const Block&)> void run_blocks(const void* arguments, Threads& threads) {
    const auto& p = *static_cast<const Arguments*>(arguments);
    threads.for_each_block(p.grid, [&](const Block& block) { kRunBlock(p, block); });
}

extern "C" {

void product(const void* arguments, Threads& threads) { run_blocks<product_block>(arguments, threads); }
void group_dot(const void* arguments, Threads& threads) { run_blocks<group_dot_block>(arguments, threads); }
void group_outer(const void* arguments, Threads& threads) { run_blocks<group_outer_block>(arguments, threads); }

Runner* start_pool(int threads) { return new Runner{Pool(threads), {}}; }

int run_calls(Runner* runner, const Call* calls, Index count) {
    const std::lock_guard guard(runner->one_program);
    for (Index i = 0; i < count; ++i)
        calls[i].kernel(calls[i].arguments, runner->pool);
    return 0;
}
}
