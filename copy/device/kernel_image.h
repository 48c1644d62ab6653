#pragma once

/* The fatbin of kernels.cu, or NULL in a build without the CUDA Toolkit. */
extern const void *const copy_kernel_image;
