/*
 * The CPU's floating-point mode. A client's thread may flush subnormals, round another way or trap,
 * and a conversion must give the same bits there as anywhere. <fenv.h> would need libm.
 */
#pragma once

#include <stdint.h>

/* Sets the mode and the sticky flags, and returns what they were. */
#if defined(__x86_64__)

#define FLOAT_MODE_DEFAULT 0x1f80

static inline uint64_t float_mode_exchange(uint64_t mode)
{
    const uint32_t wanted = (uint32_t)mode;
    uint32_t previous;

    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(previous) : "m"(wanted) : "memory");
    return previous;
}

#elif defined(__aarch64__)

#define FLOAT_MODE_DEFAULT 0

static inline uint64_t float_mode_exchange(uint64_t mode)
{
    uint64_t control;
    uint64_t flags;

    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr\n\tmsr fpcr, %2\n\tmsr fpsr, %3"
                     : "=&r"(control), "=&r"(flags)
                     : "r"(mode & UINT32_MAX), "r"(mode >> 32)
                     : "memory");
    return flags << 32 | control;
}

#else
#error "tensorpier runs on x86-64 and aarch64"
#endif
