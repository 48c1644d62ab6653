#include "commands/commands.h"
#include "files/load.h"
#include "phrase.h"

#include <string.h>
#include <unistd.h>

static bool fail_within_file(const char *path)
{
    return fail_within("%s", strcmp(path, "-") == 0 ? "standard input" : phrase_quote(path).text);
}

static bool publish(const struct arguments *arguments, const struct manifest *manifest,
                    struct input *input, DLDevice device)
{
    const tpier_put_options *options =
        TPIER_OPTIONS(tpier_put_options, .writable = arguments->options[OPTION_WRITABLE] != NULL);
    tpier_connection *connection;
    tpier_record *record = NULL;

    if (!arguments_connect(arguments, &connection))
        return false;

    bool ok =
        load_record(connection, manifest, input, device, &record)
            ? succeeded(tpier_key_put(connection, arguments->operands[0], record, options, NULL))
            : fail_within_file(arguments->operands[1]);
    tpier_record_release(record);
    tpier_connection_release(connection);
    return ok;
}

static bool run_put(const struct arguments *arguments)
{
    const char *path = arguments->operands[1];
    struct manifest manifest;
    struct input input;
    DLDevice device;

    if (!arguments_device(arguments, &device))
        return false;
    if (strcmp(path, "-") == 0 && isatty(STDIN_FILENO))
        return fail_usage("standard input is a terminal; pipe a file into it, or name one");
    if (!input_open(&input, path))
        return fail_within_file(path);

    /* The header comes first, so that a wrong file starts no daemon. */
    bool ok = manifest_read(&manifest, &input) ? publish(arguments, &manifest, &input, device)
                                               : fail_within_file(path);
    manifest_deinit(&manifest);
    input_close(&input);
    return ok;
}

const struct command command_put = {
    .name = "put",
    .operands = "KEY FILE",
    .summary = "Load a .npy or .safetensors file under a key",
    .details = "FILE may be - for standard input. Its contents tell its format.\n"
               "If no socket is named and no daemon runs, this starts one.\n",
    .min_operands = 2,
    .max_operands = 2,
    .options = TAKES(OPTION_DEVICE) | TAKES(OPTION_WRITABLE),
    .starts_daemon = true,
    .run = run_put,
};
