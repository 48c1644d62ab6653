/* A record's tensors, metadata and encoding, through a key and through a channel. */
#include "tests/limits/limits.h"

/* Tensor i is the scalar i. */
struct contents {
    tpier_named_tensor *tensors;
    size_t n_tensors;
    tpier_meta *meta;
    size_t n_meta;
};

static char *numbered(size_t number, size_t size)
{
    char *text = calloc(size + 1, 1);

    memset(text, '.', size);
    for (char *digit = text; digit < text + size && number; number /= 10)
        *digit++ = (char)('0' + number % 10);
    return text;
}

static void add_tensors(struct contents *contents, size_t count, size_t name_size)
{
    tpier_tensor *whole = counting(1, &(int64_t){ (int64_t)count });

    contents->tensors = calloc(count, sizeof *contents->tensors);
    contents->n_tensors = count;
    for (size_t i = 0; i < count; i++) {
        contents->tensors[i].name = numbered(i, name_size);
        assert_ok(tpier_tensor_select(whole, 0, (int64_t)i, &contents->tensors[i].tensor));
    }
    tpier_tensor_release(whole);
}

static void add_meta(struct contents *contents, size_t count, size_t key_size, size_t value_size)
{
    contents->meta = calloc(count, sizeof *contents->meta);
    contents->n_meta = count;
    for (size_t i = 0; i < count; i++)
        contents->meta[i] = (tpier_meta){ numbered(i, key_size), numbered(i + 1, value_size) };
}

static void contents_deinit(struct contents *contents)
{
    for (size_t i = 0; i < contents->n_tensors; i++) {
        tpier_tensor_release(contents->tensors[i].tensor);
        free((char *)contents->tensors[i].name);
    }
    for (size_t i = 0; i < contents->n_meta; i++) {
        free((char *)contents->meta[i].key);
        free((char *)contents->meta[i].value);
    }
    free(contents->tensors);
    free(contents->meta);
}

static void longest_tensor_name(struct contents *contents, size_t excess)
{
    add_tensors(contents, 2, 1024 + excess);
}

static void longest_metadata_key(struct contents *contents, size_t excess)
{
    add_meta(contents, 2, 1024 + excess, 1);
}

static void most_tensors(struct contents *contents, size_t excess)
{
    add_tensors(contents, 262144 + excess, 6);
}

static void most_entries(struct contents *contents, size_t excess)
{
    add_meta(contents, 262144 + excess, 6, 6);
}

static void most_metadata(struct contents *contents, size_t excess)
{
    add_meta(contents, 1, 1, 16 * MIB - 1 + excess);
}

static void longest_encoding(struct contents *contents, size_t excess)
{
    const size_t room = 64 * MIB - 2 * KIB - RECORD_HEAD_BYTES - RECORD_META_BYTES;
    const size_t each = RECORD_TENSOR_BYTES + LIMIT_NAME_BYTES;

    add_tensors(contents, room / each, LIMIT_NAME_BYTES);
    add_meta(contents, 1, 0, room % each + excess);
}

static const struct {
    void (*make)(struct contents *contents, size_t excess);
    const char *refusal;
    bool is_slow_to_send;
} records[] = {
    { longest_tensor_name, NAME_LIMIT },
    { longest_metadata_key, NAME_LIMIT },
    { most_tensors, "262145 tensors pass the limit of 262144 tensors in a record", true },
    { most_entries, "262145 entries pass the limit of 262144 metadata entries in a record", true },
    { most_metadata, "the metadata passes the limit of 16 MiB in a record" },
    { longest_encoding, "67106817 bytes of names, shapes and metadata pass the limit of 67106816",
      true },
};

/* Takes the record. Finding each tensor would pass the cap on time if that were quadratic. */
static void assert_has(tpier_record *record, const struct contents *contents)
{
    const tpier_record_info *info = tpier_record_describe(record);

    ck_assert(info->n_tensors == contents->n_tensors && info->n_meta == contents->n_meta);
    for (size_t i = 0; i < info->n_tensors; i++) {
        require(tpier_record_find(record, contents->tensors[i].name) == info->tensors[i].tensor);
        require(*(const int32_t *)data_of(info->tensors[i].tensor) == (int32_t)i);
    }
    ck_assert_ptr_null(tpier_record_find(record, "absent"));
    for (size_t i = 0; i < info->n_meta; i++)
        require(strcmp(info->meta[i].key, contents->meta[i].key) == 0 &&
                strcmp(info->meta[i].value, contents->meta[i].value) == 0);
    tpier_record_release(record);
}

static tpier_status make_record(const struct contents *contents, tpier_record **record)
{
    return tpier_record_new(contents->tensors, contents->n_tensors, contents->meta,
                            contents->n_meta, record);
}

static tpier_status send_copy_of(tpier_sender *sender, const struct contents *contents)
{
    return tpier_sender_send(
        sender, contents->tensors, contents->n_tensors,
        SEND(.meta = contents->meta, .n_meta = contents->n_meta, .copy = TPIER_COPY_ALWAYS), 0);
}

START_TEST(a_record_at_a_limit_passes_through_the_longest_key)
{
    const char *key = name_of_size(1024);
    struct contents contents = { 0 };
    tpier_record *record;

    records[_i].make(&contents, 0);
    assert_ok(make_record(&contents, &record));
    assert_ok(tpier_key_put(connection, key, record, NULL, NULL));
    tpier_record_release(record);
    assert_ok(tpier_key_get(connection, key, NULL, &record));
    assert_has(record, &contents);
    assert_ok(tpier_key_delete(connection, key));
    contents_deinit(&contents);
}
END_TEST

START_TEST(a_record_at_a_limit_passes_through_a_channel)
{
    tpier_sender *sender = open_sender(connection, NULL);
    tpier_receiver *receiver = open_receiver(connection, NULL);
    struct contents contents = { 0 };

    if (records[_i].is_slow_to_send)
        require_slow();
    records[_i].make(&contents, 0);
    assert_ok(send_copy_of(sender, &contents));
    assert_has(recv_record(receiver), &contents);
    contents_deinit(&contents);
    tpier_sender_release(sender);
    tpier_receiver_release(receiver);
}
END_TEST

static struct buffer encode(const struct contents *contents)
{
    struct descriptor scalar = raw_alloc(&raw, 1);
    struct buffer record = { 0 };

    scalar.view.ndim = 0;
    record_put_begin(&record, (uint32_t)contents->n_tensors, (uint32_t)contents->n_meta);
    for (size_t i = 0; i < contents->n_tensors; i++)
        record_put_tensor(&record, span_of_string(contents->tensors[i].name), &scalar.block,
                          &scalar.view);
    for (size_t i = 0; i < contents->n_meta; i++)
        record_put_meta(&record, span_of_string(contents->meta[i].key),
                        span_of_string(contents->meta[i].value));
    return record;
}

START_TEST(a_record_past_a_limit_is_refused_at_once)
{
    tpier_sender *sender = open_sender(connection, SENDER(.capacity = 1));
    tpier_receiver *receiver = open_receiver(connection, NULL);
    struct contents contents = { 0 };
    tpier_record *record;

    records[_i].make(&contents, 1);
    assert_fails(make_record(&contents, &record), TPIER_ERR_LIMIT, records[_i].refusal);

    /* The channel is full, so a send that got as far as copying would time out instead. */
    send_range(sender, 7, 8);
    assert_fails(send_copy_of(sender, &contents), TPIER_ERR_LIMIT, records[_i].refusal);
    expect_range(receiver, 7, 8);

    struct buffer encoded = encode(&contents);
    assert_put_is_refused(&encoded, records[_i].refusal);
    contents_deinit(&contents);
    tpier_sender_release(sender);
    tpier_receiver_release(receiver);
}
END_TEST

void add_record_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_record_at_a_limit_passes_through_the_longest_key, 0,
                        ARRAY_SIZE(records));
    tcase_add_loop_test(tests, a_record_at_a_limit_passes_through_a_channel, 0,
                        ARRAY_SIZE(records));
    tcase_add_loop_test(tests, a_record_past_a_limit_is_refused_at_once, 0, ARRAY_SIZE(records));
}
