/* As much of CUDA C++ as copy/kernels.cu uses, for a CPU compiler. Include it last. */
#pragma once

extern "C" {
#include "tests/sim/driver/grid.h"
}

#include <type_traits>

#pragma GCC diagnostic ignored "-Wignored-qualifiers"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wkeyword-macro"
#endif

struct one_dimension {
    unsigned x;
};

/* Checks one access to device memory, and gives the place of its bytes in this process. */
template <typename Pointer> static inline Pointer device_cast(uint64_t address)
{
    using Element = std::remove_pointer_t<Pointer>;

    if (address % alignof(Element) != 0)
        return static_cast<Pointer>(grid_fault(CUDA_ERROR_MISALIGNED_ADDRESS));
    for (const window &window : grid_state.grid.windows) {
        const uint64_t offset = address - window.address;

        if (offset < window.size && window.size - offset >= sizeof(Element))
            return reinterpret_cast<Pointer>(window.bytes + offset);
    }
    return static_cast<Pointer>(grid_fault(CUDA_ERROR_ILLEGAL_ADDRESS));
}

#define __device__
#define __global__ inline __attribute__((always_inline))
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads grid_barrier

#define threadIdx (one_dimension{ grid_state.thread })
#define blockIdx (one_dimension{ grid_state.block })
#define gridDim (one_dimension{ grid_state.grid.blocks })

/*
 * The kernels hold addresses as integers, and cast one for each access, so every access passes
 * through here. One that did not would meet an unreadable page.
 */
#define reinterpret_cast device_cast

/* A __grid_constant__ parameter is not copied for each thread, which here would be slow. */
using kernel_args_reference = const kernel_args &;
#define kernel_args kernel_args_reference
