#include "tests/fuzz/usage.h"

#include "tests/fuzz/fuzz.h"

#include <string.h>

static volatile size_t sink;

void use_text(const char *text)
{
    assert(text);
    sink = strlen(text);
}

/* Reads its lowest element and its highest. */
void use_tensor(const tpier_tensor *tensor)
{
    const tpier_tensor_info *info = tpier_tensor_describe(tensor);
    const int64_t size = info->dtype.bits * info->dtype.lanes / 8;
    int64_t ends[2] = { 0, 0 };
    void *first;

    if (!info->nbytes || info->device_type == kDLCUDA || tpier_tensor_data(tensor, &first))
        return;
    for (int i = 0; i < info->ndim; i++)
        ends[info->strides[i] > 0] += (info->shape[i] - 1) * info->strides[i] * size;
    sink = ((const uint8_t *)first)[ends[0]] + ((const uint8_t *)first)[ends[1]];
}

void use_record(const tpier_record *record)
{
    const tpier_record_info *info = tpier_record_describe(record);

    for (size_t i = 0; i < info->n_tensors; i++) {
        use_text(info->tensors[i].name);
        use_tensor(info->tensors[i].tensor);
    }
    for (size_t i = 0; i < info->n_meta; i++) {
        use_text(info->meta[i].key);
        use_text(info->meta[i].value);
    }
}
