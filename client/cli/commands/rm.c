#include "commands/commands.h"

static bool run_rm(const struct arguments *arguments)
{
    tpier_connection *connection;
    tpier_status status = TPIER_OK;
    bool ok = true;

    if (!arguments_connect(arguments, &connection))
        return false;
    for (int i = 0; i < arguments->n_operands && status != TPIER_ERR_CONNECTION; i++) {
        status = tpier_key_delete(connection, arguments->operands[i]);
        if (!succeeded(status)) {
            failure_report();
            ok = false;
        }
    }
    tpier_connection_release(connection);
    return ok;
}

const struct command command_rm = {
    .name = "rm",
    .operands = "KEY...",
    .summary = "Remove keys",
    .details = "Readers keep what they hold. A missing key fails, but the others still go.\n",
    .min_operands = 1,
    .max_operands = ANY_NUMBER,
    .run = run_rm,
};
