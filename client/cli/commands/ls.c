#include "commands/commands.h"
#include "display/table.h"
#include "document.h"
#include "phrase.h"

#include <inttypes.h>

static const char *describe_memory(const tpier_key_info *key)
{
    if (key->on_gpu)
        return key->on_host ? "host+gpu" : "gpu";
    return key->on_host ? "host" : "-";
}

static bool add_row(const tpier_key_info *key, void *table)
{
    table_add(table, "%s", key->key);
    table_add(table, "%" PRIu64, key->version);
    table_add(table, "%" PRIu64, key->n_tensors);
    table_add(table, "%s", phrase_size(key->nbytes).text);
    table_add(table, "%s", describe_memory(key));
    table_add(table, "%s", key->writable ? "yes" : "no");
    return true;
}

static bool list_as_table(tpier_connection *connection, const char *prefix)
{
    static const struct table_column columns[] = {
        { "KEY", false }, { "VERSION", true }, { "TENSORS", true },
        { "SIZE", true }, { "MEMORY", false }, { "WRITABLE", false },
    };
    struct table table = TABLE_OF(columns);
    bool ok = succeeded(tpier_key_list(connection, prefix, add_row, &table));

    if (ok)
        table_print(&table);
    table_deinit(&table);
    return ok;
}

static bool add_object(const tpier_key_info *key, void *array)
{
    json_t *object = json_object();

    json_object_set_new(object, "key", json_string(key->key));
    document_set_count(object, "version", key->version);
    document_set_count(object, "tensor_count", key->n_tensors);
    document_set_count(object, "nbytes", key->nbytes);
    json_object_set_new(object, "writable", json_boolean(key->writable));
    json_object_set_new(object, "on_host", json_boolean(key->on_host));
    json_object_set_new(object, "on_gpu", json_boolean(key->on_gpu));
    json_array_append_new(array, object);
    return true;
}

static bool list_as_json(tpier_connection *connection, const char *prefix)
{
    json_t *array = json_array();
    bool ok = succeeded(tpier_key_list(connection, prefix, add_object, array));

    if (ok)
        document_print(array);
    json_decref(array);
    return ok;
}

static bool run_ls(const struct arguments *arguments)
{
    const char *prefix = arguments->n_operands ? arguments->operands[0] : "";
    tpier_connection *connection;

    if (!arguments_connect(arguments, &connection))
        return false;

    bool ok = arguments->options[OPTION_JSON] ? list_as_json(connection, prefix)
                                              : list_as_table(connection, prefix);
    tpier_connection_release(connection);
    return ok;
}

const struct command command_ls = {
    .name = "ls",
    .operands = "[PREFIX]",
    .summary = "List the keys, or those that begin with PREFIX",
    .max_operands = 1,
    .options = TAKES(OPTION_JSON),
    .run = run_ls,
};
