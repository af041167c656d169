// Floats below 1.2e-38 count as 0 in our kernels, as in XLA. Arithmetic on them can be a hundred times slower, and an
// optimizer's moments decay into that range wherever a gradient stays 0. Every thread of a step must be in the same
// mode, or a result would depend on which thread took a task.
#pragma once

#include <cstdint>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

// Sets this thread's mode for its own lifetime.
class FlushSubnormals {
  public:
    FlushSubnormals() : before_(mode()) { set_mode(before_ | kFlush); }
    ~FlushSubnormals() { set_mode(before_); }

  private:
#if defined(__SSE__)
    static constexpr std::uint64_t kFlush = 0x8040; // FTZ and DAZ
    static std::uint64_t mode() { return _mm_getcsr(); }
    static void set_mode(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t kFlush = 1 << 24; // FZ
    static std::uint64_t mode() {
        std::uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void set_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
    static constexpr std::uint64_t kFlush = 0;
    static std::uint64_t mode() { return 0; }
    static void set_mode(std::uint64_t) {}
#endif

    std::uint64_t before_;
};
