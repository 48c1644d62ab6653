#include "copy/device/kernel_image.h"

#include <stddef.h>

#if HAVE_CUDA
#include "kernels_fatbin.h"

const void *const copy_kernel_image = kernels_fatbin;
#else
const void *const copy_kernel_image = NULL;
#endif
