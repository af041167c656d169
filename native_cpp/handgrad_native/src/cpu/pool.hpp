// A pool of threads that lives as long as the process. The caller works too, and idle threads sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/threads.hpp"

class Pool final : public Threads {
  public:
    explicit Pool(int threads) {
        try {
            for (int helper = 1; helper < threads; ++helper)
                std::thread([this] { help(); }).detach();
        } catch (const std::system_error&) {
            // The system allows no more threads. Those that started share the same blocks.
        }
    }

  private:
    void run(const Job& job) override {
        if (job.tasks == 1)
            return job.call(job.closure, 0);
        std::unique_lock lock(mutex_);
        job_ = &job;
        next_task_ = 0;
        ++jobs_posted_;
        lock.unlock();
        posted_.notify_all();
        take_tasks(job);
        watch_briefly([this] { return helping_ == 0; });
        lock.lock();
        job_ = nullptr;
        finished_.wait(lock, [this] { return helping_ == 0; });
    }

    void help() {
        for (Index seen = 0;;) {
            const auto is_new = [&] { return jobs_posted_ != seen; };
            watch_briefly(is_new);
            std::unique_lock lock(mutex_);
            posted_.wait(lock, is_new);
            seen = jobs_posted_;
            if (const Job* job = job_) {
                ++helping_;
                lock.unlock();
                take_tasks(*job);
                lock.lock();
                if (--helping_ == 0)
                    finished_.notify_one();
            }
        }
    }

    void take_tasks(const Job& job) {
        for (Index task; (task = next_task_++) < job.tasks;)
            job.call(job.closure, task);
    }

    // The next kernel of a step usually follows sooner than a sleeping thread could wake.
    template <class Condition> static void watch_briefly(const Condition& holds) {
        const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
        while (!holds() && std::chrono::steady_clock::now() < until)
            std::this_thread::yield();
    }

    std::mutex mutex_;
    std::condition_variable posted_, finished_;
    const Job* job_ = nullptr;
    std::atomic<Index> jobs_posted_{0}, next_task_{0}, helping_{0};
};
