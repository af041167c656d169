// The program: exit status 0 if all is well, 1 on a mismatch or a failure, and 2 on a wrong call.
#include "export/trials.hpp"

int main(int count, char** words) try {
    const Options options = read_options(count, words);
    OnCpu cpu(options.threads);
    Problem problem(options.sizes), checked = problem_to_check(options.sizes);
    return is_right(cpu, checked, options) && trains_and_is_timed(cpu, problem) ? 0 : 1;
} catch (const std::bad_alloc&) {
    return out_of_memory();
}
