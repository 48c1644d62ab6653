"""Passes views of the daemon's GPU memory to a CuPy RawKernel, by value and without a copy."""

import numpy as np
import tensorpier as tp

SOURCE = r"""
#include <tpier_mdspan.hpp>

extern "C" __global__ void to_grey(tpier::span<float, 2, int> grey_span,
                                   tpier::span<const unsigned char, 3, int> planes_span)
{
    const auto grey = grey_span.to_mdspan();
    const auto planes = planes_span.to_mdspan();

    for (int y = blockIdx.x; y < grey.extent(0); y += gridDim.x)
        for (int x = threadIdx.x; x < grey.extent(1); x += blockDim.x)
            grey(y, x) = 0.25f * (planes(0, y, x) + 2 * planes(1, y, x) + planes(2, y, x));
}
"""


def main() -> None:
    import cupy

    to_grey = cupy.RawKernel(SOURCE, "to_grey", options=("-std=c++17", f"-I{tp.get_include()}"))
    with tp.connect() as pier:
        image = pier.tensor(np.arange(60, dtype="uint8").reshape(4, 5, 3), device="cuda:0")
        grey = pier.empty((4, 5), "float32", device="cuda:0")

        # The kernel's element types, ranks and index type must be the tensors' own.
        to_grey((4,), (32,), (grey.mdspan("int32"), image.permute(2, 0, 1).mdspan("int32")))
        print("the last row is", grey.to("cpu").numpy()[-1].tolist())  # the copy waits for it


if __name__ == "__main__":
    main()
