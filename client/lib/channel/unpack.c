#include "client/lib/channel/unpack.h"

#include "client/lib/record.h"

#include <inttypes.h>

/* Whatever the decoder refuses was written by no sender. */
static tpier_status damaged(tpier_status status)
{
    return status ? TPIER_ERR_DAMAGED : TPIER_OK;
}

static tpier_status read_spilled(struct loan *loan, uint32_t size)
{
    const struct block_address address =
        block_address_read(&(struct reader){ .rest = { loan->storage.data, RING_INLINE_BYTES } });
    struct block *block;
    uint64_t base;

    if (size > LIMIT_FRAME_BYTES || size > address.size)
        return error_set(TPIER_ERR_DAMAGED, "its size makes no sense");

    tpier_status status =
        loan_reserve_blocks(loan, 1) ?: loan_borrow(loan, &address, false, &block);
    if (!status && block->on_gpu)
        status = error_set(TPIER_ERR_DAMAGED, "its description is on a GPU");
    if (!status)
        status = block_map(block, false, &base);
    if (status)
        return status;
    if (!buffer_reserve(&loan->storage, size))
        return error_no_memory();
    memcpy(loan->storage.data, (const void *)(uintptr_t)base, size);
    return TPIER_OK;
}

/* The encoding is checked only once it is private, at the start of the loan's storage. */
static tpier_status read_encoding(struct loan *loan)
{
    loan->storage.size = 0;
    if (!buffer_reserve(&loan->storage, RING_INLINE_BYTES))
        return error_no_memory();

    const uint32_t size = ring_slot_read(loan->end->ring, loan->claim.slot, loan->storage.data);
    tpier_status status = size > RING_INLINE_BYTES ? read_spilled(loan, size) : TPIER_OK;
    if (!status)
        loan->storage.size = size;
    return status;
}

/* After the encoding come the tensors, and then the record. Each of its parts bounds one of theirs.
 */
static tpier_status make_room(struct loan *loan, struct record_reader *reader,
                              struct record_builder *builder, uint8_t **handles)
{
    struct buffer *storage = &loan->storage;
    tpier_status status = damaged(record_read_begin(reader, buffer_span(storage)));

    if (status)
        return status;

    const size_t encoding_size = ROUND_UP(storage->size, _Alignof(max_align_t));
    const size_t handles_size = reader->n_tensors * tensor_size(0) + encoding_size;
    const size_t rest = record_size(reader->n_tensors, reader->n_meta, storage->size);
    const size_t unread = reader->in.rest.size;
    if (!buffer_reserve(storage, encoding_size - storage->size + handles_size + rest))
        return error_no_memory();

    reader->in.rest.data = storage->data + storage->size - unread;
    *handles = storage->data + encoding_size;
    record_builder_init(builder, *handles + handles_size, reader->n_tensors, reader->n_meta);
    return loan_reserve_blocks(loan, reader->n_tensors);
}

static tpier_status build(struct loan *loan, bool writable, struct record_builder *builder)
{
    struct record_reader reader;
    uint8_t *handle;
    tpier_status status = read_encoding(loan) ?: make_room(loan, &reader, builder, &handle);

    for (uint32_t i = 0; !status && i < reader.n_tensors; i++) {
        struct descriptor descriptor;
        struct block *block;
        struct span name;

        status = damaged(record_read_tensor(&reader, &name, &descriptor))
                     ?: loan_borrow(loan, &descriptor.block, writable, &block);
        if (status)
            return status;
        record_builder_add_tensor(builder, name,
                                  tensor_embed(handle, block, &descriptor.view, !writable));
        handle += tensor_size(descriptor.view.ndim);
    }
    return status ?: damaged(record_builder_read_meta(builder, &reader));
}

/* The originals are embedded in the loan, which nobody shares yet, so they need no release. */
static tpier_status replace_with_copies(struct loan *loan, struct record_builder *builder)
{
    const size_t count = builder->record->info.n_tensors;

    for (size_t done = 0; done < count; done++) {
        tpier_tensor **tensor = &builder->tensors[done].tensor;
        tpier_status status = tpier_tensor_clone(loan->end->connection, *tensor, NULL, tensor);

        if (!status)
            continue;
        while (done)
            tpier_tensor_release(builder->tensors[--done].tensor);
        return error_prefix(status,
                            "others have this record too, so a writable receiver copies it");
    }
    return TPIER_OK;
}

tpier_status loan_unpack(struct loan *loan, bool writable, tpier_record **record)
{
    const struct end *end = loan->end;
    const bool in_place =
        writable && ring_slot_is_exclusive(end->ring, loan->claim.slot, &end->reader);
    const bool copied = writable && !in_place;
    struct record_builder builder;
    tpier_status status = build(loan, in_place, &builder);

    if (!status && copied)
        status = replace_with_copies(loan, &builder);
    if (status == TPIER_ERR_DAMAGED)
        return error_prefix(status, "record %" PRIu64 " on channel %s was overwritten",
                            loan->claim.position, end->channel.text);
    if (status)
        return status;

    *record = builder.record;
    builder.record->loan = loan;
    builder.record->info.writable = writable;
    builder.record->info.sequence = loan->claim.position;
    builder.record->info.dropped = loan->claim.dropped;
    loan_share(loan, 1 + (copied ? 0 : builder.record->info.n_tensors));
    return TPIER_OK;
}
