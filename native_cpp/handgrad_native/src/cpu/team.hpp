// The threads that run a kernel, as in OpenMP: all those of a pool, or one alone. Every kernel works either way.
#pragma once

#include "cpu/pool.hpp"
#include "cpu/prefetcher.hpp"

class alignas(64) Team {
  public:
    Scratch scratch;
    Prefetcher prefetcher;

    Team() = default;
    explicit Team(ThreadPool& pool) : pool_(&pool), members_(pool.size() > 1 ? pool.size() : 0) {}

    Index size() const { return members_.empty() ? 1 : members_.size(); }

    // How many tasks to cut `work` into, counted in multiply-adds of whole vectors. A few for each thread make up for
    // a slow thread, but handing one over takes as long as some thousands of those.
    Index tasks_for(double work, Index most_a_thread = 4) const {
        const double worthwhile = work / 8192;
        if (size() == 1 || worthwhile < 1)
            return 1;
        if (worthwhile < size())
            return Index(worthwhile);
        return size() * smaller(most_a_thread, 1 + Index(worthwhile / size() / 64));
    }

    // Calls work(member, task) for each task, where `member` is the team of one that does it.
    void share(Index tasks, const Callback<Team&, Index>& work) {
        const auto do_task = [&work](Team& member, Index task) {
            const Scratch::Scope scope(member.scratch);
            work(member, task);
        };
        if (members_.empty())
            for (Index task = 0; task < tasks; ++task)
                do_task(*this, task);
        else if (tasks == 1)
            do_task(members_[0], 0);
        else
            pool_->run(tasks, [&](int thread, Index task) { do_task(members_[thread], task); });
    }

  private:
    ThreadPool* pool_ = nullptr;
    std::vector<Team> members_;
};

// `total` indices, cut into at most `most` ranges whose length is a multiple of `multiple`.
struct Partition {
    Index length, count;

    Partition(Index total, Index most, Index multiple = 1)
        : length(ceil_div(ceil_div(total, most), multiple) * multiple), count(ceil_div(total, length)) {}
};
