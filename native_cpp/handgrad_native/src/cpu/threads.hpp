// How a kernel hands its blocks to the threads. The pool itself is in pool.hpp, which printed stages do not include.
#pragma once

#include "stage.hpp"

class Threads {
  public:
    // Calls `work` once for each block of the grid, in any order and on any thread, and returns when all are done.
    template <class Work> void for_each_block(const Grid& grid, const Work& work) {
        const auto task = [&](Index number) { work(grid.block(number)); };
        run({grid.blocks(), &task,
             [](const void* closure, Index number) { (*static_cast<decltype(&task)>(closure))(number); }});
    }

  protected:
    struct Job {
        Index tasks;
        const void* closure;
        void (*call)(const void* closure, Index number);
    };

    virtual void run(const Job& job) = 0;
    ~Threads() = default;
};
