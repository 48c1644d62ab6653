/* A tensor's dimensions. */
#include "tests/limits/limits.h"

#define RANK_LIMIT "33 dimensions pass the limit of 32 dimensions"

/* Takes a tensor of 2 x 1 x ... x 1 x 3. */
static void assert_is_transpose(tpier_tensor *tensor)
{
    const tpier_tensor_info *info = tpier_tensor_describe(tensor);

    ck_assert(info->ndim == 32 && info->shape[0] == 2 && info->shape[31] == 3);
    ck_assert(memcmp(data_of(tensor), (int32_t[]){ 0, 2, 4, 1, 3, 5 }, 6 * sizeof(int32_t)) == 0);
    tpier_tensor_release(tensor);
}

START_TEST(a_tensor_has_up_to_32_dimensions)
{
    tpier_sender *sender = open_sender(connection, NULL);
    tpier_receiver *receiver = open_receiver(connection, NULL);
    int64_t shape[33];
    tpier_tensor *view;
    tpier_tensor *clone;

    for (int i = 0; i < 33; i++)
        shape[i] = i == 0 ? 3 : i == 31 ? 2 : 1;

    tpier_tensor *tensor = counting(32, shape);
    assert_ok(tpier_tensor_permute(tensor, 32, NULL, &view));
    assert_ok(tpier_tensor_clone(connection, view, NULL, &clone));
    put(connection, "key", clone);
    assert_is_transpose(get(connection, "key"));
    assert_ok(tpier_key_delete(connection, "key"));
    assert_ok(tpier_sender_send(sender, &(tpier_named_tensor){ "", view }, 1,
                                SEND(.copy = TPIER_COPY_ALWAYS), 0));
    assert_is_transpose(recv_tensor(receiver));
    tpier_tensor_release(clone);
    tpier_tensor_release(view);

    const DLTensor foreign = { shape, HOST, 33, INT32, shape };
    const tpier_status outcomes[] = {
        tpier_tensor_reshape(tensor, 33, shape, &view),
        tpier_tensor_broadcast(tensor, 33, shape, &view),
        tpier_tensor_as_strided(tensor, 33, shape, shape, 0, &view),
        tpier_tensor_import(&foreign, NULL, &view),
        tpier_sender_reserve(sender, &(tpier_tensor_spec){ INT32, 33, shape }, 1, NULL, 0, &view),
    };
    for (size_t i = 0; i < ARRAY_SIZE(outcomes); i++)
        ck_assert_int_eq(outcomes[i], TPIER_ERR_LIMIT);
    assert_fails(tpier_tensor_alloc(connection, INT32, 33, shape, NULL, &view), TPIER_ERR_LIMIT,
                 RANK_LIMIT);
    tpier_tensor_release(tensor);
    tpier_sender_release(sender);
    tpier_receiver_release(receiver);
}
END_TEST

START_TEST(the_daemon_refuses_33_dimensions)
{
    const struct descriptor held = raw_alloc(&raw, 1);
    struct buffer record = { 0 };

    record_put_begin(&record, 1, 0);
    buffer_put_span(&record, span_of_string(""));

    const size_t start = record.size;
    block_address_put(&record, &held.block);
    buffer_put_u64(&record, 0);
    buffer_put_u32(&record, dtype_word(UINT8));
    buffer_put_u32(&record, 33);
    for (int i = 0; i < 2 * 33; i++)
        buffer_put_u64(&record, 1);

    const struct span descriptor = { record.data + start, record.size - start };
    const struct span shape = { record.data + record.size - 33 * sizeof(int64_t),
                                33 * sizeof(int64_t) };
    const struct message requests[] = {
        { .type = MSG_ALLOC, .alloc = { .dtype = dtype_word(UINT8), .shape = shape } },
        { .type = MSG_HOLD, .hold.descriptor = descriptor },
        { .type = MSG_COPY, .copy.pairs = descriptor },
    };
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        assert_daemon_refuses(requests[i], RANK_LIMIT);
    assert_put_is_refused(&record, RANK_LIMIT);
}
END_TEST

void add_dimension_tests(TCase *tests)
{
    tcase_add_test(tests, a_tensor_has_up_to_32_dimensions);
    tcase_add_test(tests, the_daemon_refuses_33_dimensions);
}
