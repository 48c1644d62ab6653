#include "commands/commands.h"
#include "display/table.h"
#include "document.h"
#include "phrase.h"

#include <inttypes.h>

static uint64_t total_bytes(const tpier_record_info *record)
{
    uint64_t total = 0;

    for (size_t i = 0; i < record->n_tensors; i++)
        total += tpier_tensor_describe(record->tensors[i].tensor)->nbytes;
    return total;
}

static void print_summary(const char *key, const tpier_record_info *record)
{
    static const struct table_column columns[2] = { 0 };
    struct table table = TABLE_OF(columns);

    table_add(&table, "key");
    table_add(&table, "%s", key);
    table_add(&table, "version");
    table_add(&table, "%" PRIu64, record->version);
    table_add(&table, "writable");
    table_add(&table, "%s", record->writable ? "yes" : "no");
    table_add(&table, "tensors");
    table_add(&table, "%zu", record->n_tensors);
    table_add(&table, "size");
    table_add(&table, "%s", phrase_size(total_bytes(record)).text);
    table_print(&table);
    table_deinit(&table);
}

static void print_metadata(const tpier_record_info *record)
{
    static const struct table_column columns[] = { { "METADATA", false }, { "VALUE", false } };
    struct table table = TABLE_OF(columns);

    for (size_t i = 0; i < record->n_meta; i++) {
        table_add(&table, "%s", record->meta[i].key);
        table_add(&table, "%s", record->meta[i].value);
    }
    table_print(&table);
    table_deinit(&table);
}

static void print_tensors(const tpier_record_info *record)
{
    static const struct table_column columns[] = {
        { "NAME", false },  { "DTYPE", false },  { "SHAPE", false }, { "STRIDES", false },
        { "OFFSET", true }, { "DEVICE", false }, { "SIZE", true },
    };
    struct table table = TABLE_OF(columns);

    for (size_t i = 0; i < record->n_tensors; i++) {
        const tpier_named_tensor *named = &record->tensors[i];
        const tpier_tensor_info *info = tpier_tensor_describe(named->tensor);

        table_add(&table, "%s", *named->name ? named->name : "''");
        table_add(&table, "%s", phrase_dtype(info->dtype).text);
        table_add(&table, "%s", phrase_tuple(info->shape, info->ndim).text);
        table_add(&table, "%s", phrase_tuple(info->strides, info->ndim).text);
        table_add(&table, "%" PRIu64, info->byte_offset);
        table_add(&table, "%s", phrase_device(named->tensor).text);
        table_add(&table, "%s", phrase_size(info->nbytes).text);
    }
    table_print(&table);
    table_deinit(&table);
}

static void show_as_tables(const char *key, const tpier_record_info *record)
{
    print_summary(key, record);
    if (record->n_meta) {
        putchar('\n');
        print_metadata(record);
    }
    if (record->n_tensors) {
        putchar('\n');
        print_tensors(record);
    }
}

static json_t *make_integers(const int64_t *values, int count)
{
    json_t *array = json_array();

    for (int i = 0; i < count; i++)
        json_array_append_new(array, json_integer(values[i]));
    return array;
}

static json_t *make_tensor(const tpier_named_tensor *named)
{
    const tpier_tensor_info *info = tpier_tensor_describe(named->tensor);
    json_t *object = json_object();

    json_object_set_new(object, "name", json_string(named->name));
    json_object_set_new(object, "dtype", json_string(phrase_dtype(info->dtype).text));
    json_object_set_new(object, "shape", make_integers(info->shape, info->ndim));
    json_object_set_new(object, "strides", make_integers(info->strides, info->ndim));
    document_set_count(object, "byte_offset", info->byte_offset);
    json_object_set_new(object, "device", json_string(phrase_device(named->tensor).text));
    document_set_count(object, "nbytes", info->nbytes);
    return object;
}

static void show_as_json(const char *key, const tpier_record_info *record)
{
    json_t *object = json_object();
    json_t *metadata = json_object();
    json_t *tensors = json_array();

    for (size_t i = 0; i < record->n_meta; i++)
        json_object_set_new(metadata, record->meta[i].key, json_string(record->meta[i].value));
    for (size_t i = 0; i < record->n_tensors; i++)
        json_array_append_new(tensors, make_tensor(&record->tensors[i]));

    json_object_set_new(object, "key", json_string(key));
    document_set_count(object, "version", record->version);
    document_set_count(object, "tensor_count", record->n_tensors);
    document_set_count(object, "nbytes", total_bytes(record));
    json_object_set_new(object, "writable", json_boolean(record->writable));
    json_object_set_new(object, "metadata", metadata);
    json_object_set_new(object, "tensors", tensors);
    document_print(object);
    json_decref(object);
}

static bool run_show(const struct arguments *arguments)
{
    const char *key = arguments->operands[0];
    tpier_connection *connection = NULL;
    tpier_record *record = NULL;
    bool ok = arguments_connect(arguments, &connection) &&
              succeeded(tpier_key_get(connection, key, NULL, &record));

    if (ok && arguments->options[OPTION_JSON])
        show_as_json(key, tpier_record_describe(record));
    else if (ok)
        show_as_tables(key, tpier_record_describe(record));
    tpier_record_release(record);
    tpier_connection_release(connection);
    return ok;
}

const struct command command_show = {
    .name = "show",
    .operands = "KEY",
    .summary = "Describe a key's tensors and metadata",
    .details = "Strides count elements. Offsets count bytes from the start of a block.\n",
    .min_operands = 1,
    .max_operands = 1,
    .options = TAKES(OPTION_JSON),
    .run = run_show,
};
