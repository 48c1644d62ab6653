#include "files/load.h"

#include "display/progress.h"

#include <byteswap.h>

static void swap_bytes(void *data, const struct stored_tensor *stored)
{
    /* The two parts of a complex number keep their places. */
    unsigned size = stored->dtype.bits / (stored->dtype.code == kDLComplex ? 16 : 8);
    size_t count = stored->nbytes / size;

    if (size == 2)
        for (uint16_t *word = data; count--; word++)
            *word = bswap_16(*word);
    else if (size == 4)
        for (uint32_t *word = data; count--; word++)
            *word = bswap_32(*word);
    else if (size == 8)
        for (uint64_t *word = data; count--; word++)
            *word = bswap_64(*word);
}

/* Gives a host tensor that is laid out as the file is. */
static bool allocate_like(tpier_connection *connection, const struct stored_tensor *stored,
                          DLDevice device, tpier_tensor **tensor)
{
    const tpier_alloc_options *options =
        device.device_type == kDLCUDA ? NULL : TPIER_OPTIONS(tpier_alloc_options, .device = device);
    int64_t reversed[TPIER_MAX_DIMS];
    tpier_tensor *transpose;

    if (!stored->column_major)
        return succeeded(tpier_tensor_alloc(connection, stored->dtype, stored->ndim, stored->shape,
                                            options, tensor));

    for (int i = 0; i < stored->ndim; i++)
        reversed[i] = stored->shape[stored->ndim - 1 - i];
    if (!succeeded(tpier_tensor_alloc(connection, stored->dtype, stored->ndim, reversed, options,
                                      &transpose)))
        return false;

    bool ok = succeeded(tpier_tensor_permute(transpose, stored->ndim, NULL, tensor));
    tpier_tensor_release(transpose);
    return ok;
}

static bool fill(tpier_tensor *tensor, const struct stored_tensor *stored, struct input *input)
{
    void *data;

    if (!succeeded(tpier_tensor_data(tensor, &data)) ||
        !input_read(input, data, stored->nbytes, "the data"))
        return false;
    if (stored->big_endian)
        swap_bytes(data, stored);
    return true;
}

static bool move_to_gpu(tpier_connection *connection, DLDevice device, tpier_tensor **tensor)
{
    tpier_tensor *clone;

    if (!succeeded(tpier_tensor_clone(
            connection, *tensor, TPIER_OPTIONS(tpier_clone_options, .device = device), &clone)))
        return false;
    tpier_tensor_release(*tensor);
    *tensor = clone;

    /* The next tensor may need the room that this one had on the host. */
    return succeeded(tpier_connection_flush(connection));
}

static bool check_end(const struct manifest *manifest, struct input *input)
{
    int next;

    if (!input_peek(input, &next))
        return false;
    if (next == EOF)
        return true;
    if (manifest->format != STORED_NPY)
        return fail("the bytes at its end belong to no tensor");
    complain("warning: ignoring what follows the first array, as numpy.load does");
    return true;
}

/* Advances `*next` past each tensor that it begins. Those are the caller's, on failure too. */
static bool load_tensors(tpier_connection *connection, struct source_file *file, DLDevice device,
                         tpier_named_tensor **next)
{
    for (size_t i = 0; i < file->manifest.n_tensors; i++) {
        const struct stored_tensor *stored = &file->manifest.tensors[i];

        if (stored->is_superseded) {
            if (!input_skip(&file->input, stored->nbytes))
                return false;
            continue;
        }

        tpier_named_tensor *named = (*next)++;
        named->name = stored->name;
        if (!allocate_like(connection, stored, device, &named->tensor) ||
            !fill(named->tensor, stored, &file->input) ||
            (device.device_type == kDLCUDA && !move_to_gpu(connection, device, &named->tensor)))
            return fail_within_tensor(stored->name);
    }
    return check_end(&file->manifest, &file->input);
}

static bool load_file(tpier_connection *connection, struct source_file *file, DLDevice device,
                      tpier_named_tensor **next)
{
    bool ok = source_file_resume(file) && load_tensors(connection, file, device, next);

    input_close(&file->input);
    return ok || fail_within_shard(file);
}

bool load_record(tpier_connection *connection, struct source *source, DLDevice device,
                 tpier_record **record)
{
    tpier_named_tensor *tensors = allocate_array(source->n_tensors, sizeof *tensors);
    tpier_named_tensor *next = tensors;
    bool ok = true;

    progress_begin("loading", source->nbytes);
    for (size_t i = 0; ok && i < source->n_files; i++)
        ok = load_file(connection, &source->files[i], device, &next);
    ok = ok && succeeded(tpier_record_new(tensors, source->n_tensors, source->meta, source->n_meta,
                                          record));

    progress_end();
    for (size_t i = 0; i < source->n_tensors; i++)
        tpier_tensor_release(tensors[i].tensor);
    free(tensors);
    return ok;
}
