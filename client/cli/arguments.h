/* The command line's grammar, and the help that describes it. */
#pragma once

#include "base.h"

#include <limits.h>

enum option_id {
    OPTION_NAME,
    OPTION_SLICE,
    OPTION_PERMUTE,
    OPTION_DTYPE,
    OPTION_DEVICE,
    OPTION_WRITABLE,
    OPTION_INTO,
    OPTION_INTO_NAME,
    OPTION_WAIT,
    OPTION_OUTPUT,
    OPTION_FORMAT,
    OPTION_CHANNEL,
    OPTION_GPUS,
    OPTION_JSON,
    OPTION_SOCKET,
    OPTION_HELP,
    OPTION_VERSION,
    OPTION_COUNT,
};

#define TAKES(option) (1U << (option))
#define ANY_NUMBER INT_MAX

struct arguments {
    const struct command *command; /* NULL only with --help or --version */
    char **operands;
    int n_operands;
    const char *options[OPTION_COUNT]; /* NULL if absent, and "" for a flag that is present */
};

struct command {
    const char *name;
    const char *operands; /* as the usage line shows them */
    const char *summary;
    const char *details; /* whole lines, or NULL */
    int min_operands;
    int max_operands;
    unsigned options; /* TAKES() of each, besides those that every command takes */
    bool starts_daemon;
    bool (*run)(const struct arguments *arguments);
};

/* Options may come anywhere before "--". The result points into `argv`, which this reorders. */
MUST_USE bool arguments_parse(struct arguments *arguments, int argc, char **argv);

/* Describes one command, or with NULL the program. */
void arguments_print_help(const struct command *command);

/* Reads --device. Without it, `*device` is all zeros, which libtpier takes as its default. */
MUST_USE bool arguments_device(const struct arguments *arguments, DLDevice *device);

/* Connects to the daemon that --socket or the environment names. */
MUST_USE bool arguments_connect(const struct arguments *arguments, tpier_connection **connection);
