#include "files/packed.h"

static bool write_in_place(struct output *output, const tpier_tensor *tensor)
{
    void *data;

    return succeeded(tpier_tensor_data(tensor, &data)) &&
           output_write(output, data, tpier_tensor_describe(tensor)->nbytes);
}

bool write_packed(struct output *output, tpier_connection *connection, const tpier_tensor *tensor)
{
    const tpier_tensor_info *info = tpier_tensor_describe(tensor);
    tpier_tensor *packed;

    if (info->contiguous && info->device_type != kDLCUDA)
        return write_in_place(output, tensor);
    if (!succeeded(tpier_tensor_clone(connection, tensor,
                                      TPIER_OPTIONS(tpier_clone_options, .device = { kDLCPU, 0 }),
                                      &packed)))
        return false;

    bool ok = write_in_place(output, packed);
    tpier_tensor_release(packed);

    /* The next tensor may need the room that this copy had. */
    return ok && succeeded(tpier_connection_flush(connection));
}
