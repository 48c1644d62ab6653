#include "tests/support/places.h"

#include "util/macros.h"

#ifdef CUDA_SIM_DIR
#include "tests/sim/framework.h"
#endif

enum {
    GUARD_VALUE = 0xa5,
    PIECE_BYTES = 4 << 20,
};

const struct route routes[ROUTES] = {
    { SHARED_HOST, SHARED_HOST },  { SHARED_GPU, SHARED_HOST },  { SHARED_HOST, SHARED_GPU },
    { SHARED_GPU, SHARED_GPU },    { SECOND_GPU, SHARED_GPU },   { SHARED_HOST, PRIVATE_HOST },
    { PRIVATE_HOST, SHARED_HOST }, { SHARED_GPU, PRIVATE_HOST }, { PRIVATE_HOST, SHARED_GPU },
    { SHARED_GPU, PRIVATE_GPU },   { PRIVATE_GPU, SECOND_GPU },
};

void require_simulator(const char *reason)
{
    require_gpu();
    if (on_real_gpu())
        skip_test(reason);
}

DLDevice device_of(enum place place)
{
    return place < SHARED_GPU ? HOST : GPU(place == SECOND_GPU);
}

#ifdef CUDA_SIM_DIR

void require_gpu(void)
{
    select_driver();
}

static void enter_gpu(int ordinal)
{
    static CUcontext contexts[2];
    int count;

    if (!contexts[0])
        contexts[0] = framework_start(0);
    if (!contexts[ordinal]) {
        assert_cuda(cu.DeviceGetCount(&count));
        if (ordinal >= count)
            skip_test("needs a second GPU");
        contexts[ordinal] = framework_start(ordinal);
    }
    assert_cuda(cu.CtxSetCurrent(contexts[ordinal]));
}

static void gpu_read(void *dst, const void *src, size_t size)
{
    assert_cuda(cu.MemcpyDtoH(dst, (CUdeviceptr)src, size));
}

static void gpu_write(void *dst, const void *src, size_t size)
{
    assert_cuda(cu.MemcpyHtoD((CUdeviceptr)dst, src, size));
}

static void *gpu_malloc(size_t size)
{
    CUdeviceptr address;

    assert_cuda(cu.MemAlloc(&address, size));
    return (void *)address;
}

static void gpu_free(void *address)
{
    enter_gpu(0);
    assert_cuda(cu.MemFree((CUdeviceptr)address));
}

#else

void require_gpu(void)
{
    skip_test("built without the CUDA Toolkit");
}

#define enter_gpu(ordinal) require_gpu()
#define gpu_read(dst, src, size) require_gpu()
#define gpu_write(dst, src, size) require_gpu()
#define gpu_malloc(size) NULL
#define gpu_free NULL

#endif

void read_memory(DLDevice device, const void *address, void *out, size_t size)
{
    if (device.device_type == kDLCPU) {
        memcpy(out, address, size);
        return;
    }
    enter_gpu(device.device_id);
    gpu_read(out, address, size);
}

static tpier_tensor *private_tensor(DLDevice device, int64_t size)
{
    const bool on_host = device.device_type == kDLCPU;
    void *memory = on_host ? malloc((size_t)size) : gpu_malloc((size_t)size);
    DLTensor source = { memory, device, 1, UINT8, &size, NULL, 0 };
    tpier_tensor *tensor = NULL;

    assert_ok(tpier_tensor_import(&source,
                                  TPIER_OPTIONS(tpier_import_options, .context = memory,
                                                .deleter = on_host ? free : gpu_free),
                                  &tensor));
    return tensor;
}

static void write_at(const struct guarded *buffer, size_t offset, const void *bytes, size_t size)
{
    uint8_t *address = (uint8_t *)data_of(buffer->whole) + offset;

    if (device_of(buffer->place).device_type == kDLCPU)
        memcpy(address, bytes, size);
    else if (size)
        gpu_write(address, bytes, size);
}

/* A piece at a time, since some buffers have gigabytes. */
static void check_at(const struct guarded *buffer, size_t offset, const uint8_t *wanted,
                     size_t size)
{
    uint8_t *found = malloc(MIN(size, (size_t)PIECE_BYTES) + 1);

    for (size_t done = 0; done < size; done += PIECE_BYTES) {
        const size_t length = MIN(size - done, (size_t)PIECE_BYTES);
        size_t at = 0;

        read_memory(device_of(buffer->place), (uint8_t *)data_of(buffer->whole) + offset + done,
                    found, length);
        if (memcmp(found, wanted + done, length) == 0)
            continue;
        while (found[at] == wanted[done + at])
            at++;
        ck_abort_msg("byte %td of %zu is %u instead of %u",
                     (ptrdiff_t)(offset + done + at) - GUARD_BYTES, buffer->size, found[at],
                     wanted[done + at]);
    }
    free(found);
}

static const uint8_t *guard(void)
{
    static uint8_t bytes[GUARD_BYTES];

    return memset(bytes, GUARD_VALUE, sizeof bytes);
}

struct guarded guarded_new(tpier_connection *connection, enum place place, const void *contents,
                           size_t size)
{
    const DLDevice device = device_of(place);
    const int64_t total = GUARD_BYTES + (int64_t)size + GUARD_BYTES;
    struct guarded buffer = { place, size, NULL };

    if (device.device_type == kDLCUDA)
        enter_gpu(device.device_id);
    if (place == PRIVATE_HOST || place == PRIVATE_GPU)
        buffer.whole = private_tensor(device, total);
    else
        buffer.whole = alloc(connection, device, UINT8, 1, &total);

    write_at(&buffer, 0, guard(), GUARD_BYTES);
    write_at(&buffer, GUARD_BYTES, contents, size);
    write_at(&buffer, GUARD_BYTES + size, guard(), GUARD_BYTES);
    return buffer;
}

void guarded_check_and_free(struct guarded *buffer, const void *expected)
{
    check_at(buffer, 0, guard(), GUARD_BYTES);
    check_at(buffer, GUARD_BYTES, expected, buffer->size);
    check_at(buffer, GUARD_BYTES + buffer->size, guard(), GUARD_BYTES);
    tpier_tensor_release(buffer->whole);
}

tpier_tensor *guarded_view(const struct guarded *buffer, DLDataType dtype, int64_t byte_offset,
                           int ndim, const int64_t *shape, const int64_t *strides)
{
    const int64_t start = GUARD_BYTES + byte_offset;
    tpier_tensor *bytes = NULL;
    tpier_tensor *first = NULL;
    tpier_tensor *view = NULL;

    assert_ok(tpier_tensor_slice(buffer->whole, 0, start, start + dtype.bits * dtype.lanes / 8, 1,
                                 &bytes));
    assert_ok(tpier_tensor_reinterpret(bytes, dtype, &first));
    assert_ok(tpier_tensor_as_strided(first, ndim, shape, strides, 0, &view));
    tpier_tensor_release(first);
    tpier_tensor_release(bytes);
    return view;
}
