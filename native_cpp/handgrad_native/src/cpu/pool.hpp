// A pool of threads. The caller works too, and a thread that has had nothing to do for 250 µs goes to sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "common.hpp"
#include "cpu/subnormals.hpp"

// A reference to a lambda. Unlike a template parameter, it lets the code that calls it be compiled only once.
template <class... Arguments> class Callback {
  public:
    template <class Lambda>
    Callback(const Lambda& lambda)
        : lambda_(&lambda), call_([](const void* lambda, Arguments... arguments) {
              (*static_cast<const Lambda*>(lambda))(arguments...);
          }) {}

    void operator()(Arguments... arguments) const { call_(lambda_, arguments...); }

  private:
    const void* lambda_;
    void (*call_)(const void*, Arguments...);
};

class ThreadPool {
  public:
    explicit ThreadPool(int threads) : queues_(threads) {
        try {
            for (int thread = 1; thread < threads; ++thread)
                workers_.emplace_back([this, thread] { work_loop(thread); });
        } catch (const std::system_error&) {
            // The system allows no more threads. Those that started share the same tasks.
        }
    }

    ~ThreadPool() {
        closing_ = true;
        wake();
        for (std::thread& worker : workers_)
            worker.join();
    }

    int size() const { return int(workers_.size()) + 1; }

    // Calls work(thread, task) once for each task, and returns when all are done. Each thread starts on a range of its
    // own, so it meets the same data in every step. It then takes what the others have not begun.
    void run(Index tasks, const Callback<int, Index>& work) {
        const std::lock_guard<std::mutex> guard(one_caller_);
        const Index threads = smaller(size(), tasks);
        work_ = &work;
        unfinished_.store(tasks, std::memory_order_relaxed);
        bool is_anyone_asleep = false;
        for (Index thread = 0; thread < threads; ++thread) {
            Queue& queue = queues_[thread];
            queue.end = tasks * (thread + 1) / threads;
            queue.left.store(queue.end - tasks * thread / threads, std::memory_order_release);
            is_anyone_asleep |= queue.is_asleep;
        }
        if (is_anyone_asleep) // one that falls asleep just now misses only this job
            wake();
        take_tasks(0);
        while (!spin_until([this] { return unfinished_ == 0; }))
            std::this_thread::yield();
        if (failure_)
            std::rethrow_exception(std::exchange(failure_, nullptr));
    }

  private:
    struct alignas(64) Queue {
        std::atomic<Index> left{0}; // the last so many before `end`
        Index end = 0;
        std::atomic<bool> is_asleep{false};
    };

    void work_loop(int thread) {
        const FlushSubnormals mode;
        const auto is_needed = [&] { return queues_[thread].left > 0 || closing_; };
        for (int idle_spins = 0; !closing_;) {
            if (spin_until(is_needed)) {
                take_tasks(thread);
                idle_spins = 0;
            } else if (++idle_spins < kSpinsBeforeSleep) {
                std::this_thread::yield();
            } else {
                std::unique_lock<std::mutex> lock(sleep_);
                queues_[thread].is_asleep = true;
                if (!is_needed())
                    woken_.wait(lock);
                queues_[thread].is_asleep = false;
                idle_spins = 0; // even if it woke too late for this job, the next is near
            }
        }
    }

    // A claimed task keeps `run` from returning, so the job's fields hold still while they are read.
    void take_tasks(int thread) {
        Index done = 0;
        for (std::size_t next = 0, threads = queues_.size(); next < threads; ++next) {
            Queue& queue = queues_[(thread + next) % threads];
            for (Index left = queue.left; left > 0;)
                if (queue.left.compare_exchange_weak(left, left - 1)) {
                    ++done;
                    attempt(thread, queue.end - left);
                    left = queue.left;
                }
        }
        unfinished_ -= done;
    }

    void attempt(int thread, Index task) {
        try {
            (*work_)(thread, task);
        } catch (...) {
            const std::lock_guard<std::mutex> guard(sleep_);
            failure_ = std::current_exception();
        }
    }

    // Once the lock is held, every worker is either waiting or yet to look for work.
    void wake() {
        const std::lock_guard<std::mutex> guard(sleep_);
        woken_.notify_all();
    }

    // Spins for up to 5 µs. The next job of a step usually comes sooner than a sleeping thread could wake.
    template <class Condition> static bool spin_until(const Condition& holds) {
        const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(5);
        while (!holds())
            if (std::chrono::steady_clock::now() > until)
                return false;
        return true;
    }

    static constexpr int kSpinsBeforeSleep = 50; // waking takes longer than most waits within a step

    std::vector<Queue> queues_;
    std::vector<std::thread> workers_;
    std::mutex one_caller_, sleep_;
    std::condition_variable woken_;
    std::exception_ptr failure_;
    std::atomic<bool> closing_{false};
    alignas(64) const Callback<int, Index>* work_ = nullptr;
    alignas(64) std::atomic<Index> unfinished_{0};
};
