#include "commands/commands.h"
#include "display/table.h"
#include "document.h"
#include "phrase.h"

#include <inttypes.h>
#include <string.h>

#define COUNT(field)                                \
    {                                               \
#field, offsetof(tpier_stats, field), false \
    }
#define BYTES(field)                               \
    {                                              \
#field, offsetof(tpier_stats, field), true \
    }

static const struct counter {
    const char *name;
    size_t offset;
    bool is_size;
} counters[] = {
    COUNT(pid),
    COUNT(clients),
    COUNT(keys),
    COUNT(channels),
    COUNT(blocks),
    BYTES(host_bytes_used),
    BYTES(host_bytes_resident),
    BYTES(host_bytes_limit),
    BYTES(pinned_bytes_used),
    BYTES(pinned_bytes_reserved),
    BYTES(pinned_bytes_limit),
    BYTES(device_bytes_used),
    BYTES(device_bytes_reserved),
    COUNT(copies),
    BYTES(bytes_copied),
    COUNT(records_discarded),
    COUNT(keys_evicted),
    COUNT(keys_expired),
    BYTES(client_bytes_limit),
};

_Static_assert(sizeof(tpier_stats) ==
                   offsetof(tpier_stats, pid) + ARRAY_SIZE(counters) * sizeof(uint64_t),
               "every counter must be listed");

static uint64_t read_counter(const tpier_stats *stats, const struct counter *counter)
{
    uint64_t value;

    memcpy(&value, (const char *)stats + counter->offset, sizeof value);
    return value;
}

static void print_counters(const tpier_stats *stats)
{
    static const struct table_column columns[] = { { NULL, false }, { NULL, true } };
    struct table table = TABLE_OF(columns);

    for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
        uint64_t value = read_counter(stats, &counters[i]);

        table_add(&table, "%s", counters[i].name);
        if (counters[i].is_size)
            table_add(&table, "%s", phrase_size(value).text);
        else
            table_add(&table, "%" PRIu64, value);
    }
    table_print(&table);
    table_deinit(&table);
}

static bool add_gpu_row(const tpier_gpu_info *gpu, void *table)
{
    if (gpu->device_id < 0)
        table_add(table, "-");
    else
        table_add(table, "cuda:%" PRId32, gpu->device_id);
    table_add(table, "%s", gpu->name);
    table_add(table, "%s", phrase_size(gpu->bytes_used).text);
    table_add(table, "%s", phrase_size(gpu->bytes_reserved).text);
    table_add(table, "%s", phrase_size(gpu->bytes_limit).text);
    table_add(table, "%s", gpu->uuid);
    return true;
}

static bool report_as_tables(tpier_connection *connection, const tpier_stats *stats, bool with_gpus)
{
    static const struct table_column columns[] = {
        { "DEVICE", false },  { "NAME", false }, { "USED", true },
        { "RESERVED", true }, { "LIMIT", true }, { "UUID", false },
    };
    struct table gpus = TABLE_OF(columns);
    bool ok = !with_gpus || succeeded(tpier_connection_list_gpus(connection, add_gpu_row, &gpus));

    if (ok) {
        print_counters(stats);
        if (with_gpus)
            puts(gpus.n_cells ? "" : "\nThe daemon has no GPU.");
        table_print(&gpus);
    }
    table_deinit(&gpus);
    return ok;
}

static bool add_gpu_object(const tpier_gpu_info *gpu, void *array)
{
    json_t *object = json_object();

    json_object_set_new(object, "device",
                        gpu->device_id < 0 ? json_null()
                                           : json_sprintf("cuda:%" PRId32, gpu->device_id));
    json_object_set_new(object, "name", json_string(gpu->name));
    json_object_set_new(object, "uuid", json_string(gpu->uuid));
    document_set_count(object, "bytes_used", gpu->bytes_used);
    document_set_count(object, "bytes_reserved", gpu->bytes_reserved);
    document_set_count(object, "bytes_limit", gpu->bytes_limit);
    json_array_append_new(array, object);
    return true;
}

static bool report_as_json(tpier_connection *connection, const tpier_stats *stats, bool with_gpus)
{
    json_t *object = json_object();
    bool ok = true;

    for (size_t i = 0; i < ARRAY_SIZE(counters); i++)
        document_set_count(object, counters[i].name, read_counter(stats, &counters[i]));
    if (with_gpus) {
        json_t *gpus = json_array();

        ok = succeeded(tpier_connection_list_gpus(connection, add_gpu_object, gpus));
        json_object_set_new(object, "gpus", gpus);
    }
    if (ok)
        document_print(object);
    json_decref(object);
    return ok;
}

static bool run_stats(const struct arguments *arguments)
{
    bool with_gpus = arguments->options[OPTION_GPUS] != NULL;
    tpier_stats stats = { .size = sizeof stats };
    tpier_connection *connection = NULL;
    bool ok = arguments_connect(arguments, &connection) &&
              succeeded(tpier_connection_stats(connection, &stats)) &&
              (arguments->options[OPTION_JSON] ? report_as_json(connection, &stats, with_gpus)
                                               : report_as_tables(connection, &stats, with_gpus));

    tpier_connection_release(connection);
    return ok;
}

const struct command command_stats = {
    .name = "stats",
    .operands = "",
    .summary = "Print the daemon's counters",
    .options = TAKES(OPTION_GPUS) | TAKES(OPTION_JSON),
    .run = run_stats,
};
