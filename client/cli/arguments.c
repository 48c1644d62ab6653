#include "arguments.h"

#include "commands/commands.h"
#include "phrase.h"

#include <getopt.h>
#include <string.h>

enum {
    COMMON_OPTIONS = TAKES(OPTION_SOCKET) | TAKES(OPTION_HELP) | TAKES(OPTION_VERSION),
    FIRST_LONG_CODE = 256, /* getopt's codes below this are letters */
    OPERAND_CODE = 1,
    HELP_COLUMN = 24,
};

static const struct command *const commands[] = {
    &command_put,  &command_get, &command_cp,    &command_ls,
    &command_show, &command_rm,  &command_stats, &command_stop,
};

static const struct option_spec {
    const char *name;
    const char *value; /* its placeholder, or NULL for a flag */
    const char *help;
    char letter;
} specs[OPTION_COUNT] = {
    [OPTION_NAME] = { "name", "TENSOR", "take this tensor of the record, alone", 0 },
    [OPTION_SLICE] = { "slice", "SLICE", "index the tensor as NumPy does: '1:3,::-1'", 0 },
    [OPTION_PERMUTE] = { "permute", "AXES", "reorder its axes, after --slice: 0,3,1,2", 0 },
    [OPTION_DTYPE] = { "dtype", "DTYPE", "convert to this dtype, such as float16", 0 },
    [OPTION_DEVICE] = { "device", "DEVICE", "store the tensors on cpu, pinned or cuda:N", 0 },
    [OPTION_WRITABLE] = { "writable", NULL, "let readers write the tensors in place", 0 },
    [OPTION_INTO] = { "into", "SLICE", "write into this slice of DST; '...' is all of it", 0 },
    [OPTION_INTO_NAME] = { "into-name", "TENSOR", "the tensor of DST that --into writes", 0 },
    [OPTION_WAIT] = { "wait", "SECONDS", "wait this long for the key, or 'inf'", 0 },
    [OPTION_OUTPUT] = { "output", "FILE", "write this file, or - for standard output", 'o' },
    [OPTION_FORMAT] = { "format", "FORMAT", "npy or safetensors, whatever the file's name", 0 },
    [OPTION_CHANNEL] = { "channel", NULL, "the names are channels, and not keys", 0 },
    [OPTION_GPUS] = { "gpus", NULL, "list the GPUs too, which initialises CUDA", 0 },
    [OPTION_JSON] = { "json", NULL, "print JSON", 0 },
    [OPTION_SOCKET] = { "socket", "PATH", "the daemon's socket; default: $TPIER_SOCKET", 0 },
    [OPTION_HELP] = { "help", NULL, "print this help", 'h' },
    [OPTION_VERSION] = { "version", NULL, "print the version", 0 },
};

static int code_of(int id)
{
    return specs[id].letter ? specs[id].letter : FIRST_LONG_CODE + id;
}

/* Returns OPTION_COUNT if the code is no option's. */
static int option_of(int code)
{
    int id = 0;

    while (id < OPTION_COUNT && code_of(id) != code)
        id++;
    return id;
}

/* Explains getopt's refusal of `word`. */
static bool refuse_option(int code, const char *word)
{
    int id = option_of(optopt);

    if (id == OPTION_COUNT)
        return fail_usage("unknown option %s", phrase_quote(word).text);
    return fail_usage("--%s %s", specs[id].name, code == ':' ? "needs a value" : "takes no value");
}

static bool split_words(struct arguments *arguments, int argc, char **argv)
{
    struct option table[OPTION_COUNT + 1] = { 0 };

    for (int id = 0; id < OPTION_COUNT; id++)
        table[id] = (struct option){ .name = specs[id].name,
                                     .has_arg = specs[id].value ? required_argument : no_argument,
                                     .val = code_of(id) };

    /* Operands move to the front of argv, over words that getopt has passed. */
    *arguments = (struct arguments){ .operands = argv + 1 };
    for (;;) {
        const char *word = argv[optind];
        int code = getopt_long(argc, argv, "-:ho:", table, NULL);
        int id = option_of(code);

        if (code == -1)
            break;
        if (code == OPERAND_CODE)
            arguments->operands[arguments->n_operands++] = optarg;
        else if (id == OPTION_COUNT)
            return refuse_option(code, word);
        else if (arguments->options[id] && !(TAKES(id) & COMMON_OPTIONS))
            return fail_usage("--%s is given twice", specs[id].name);
        else
            arguments->options[id] = specs[id].value ? optarg : "";
    }
    while (optind < argc)
        arguments->operands[arguments->n_operands++] = argv[optind++];
    return true;
}

static const char *take_operand(struct arguments *arguments)
{
    arguments->n_operands--;
    return *arguments->operands++;
}

static bool take_command(struct arguments *arguments)
{
    const char *name = take_operand(arguments);

    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(name, commands[i]->name) == 0)
            arguments->command = commands[i];
    return arguments->command || fail_usage("unknown command %s", phrase_quote(name).text);
}

static bool check_against_command(const struct arguments *arguments)
{
    const struct command *command = arguments->command;

    if (!command)
        return fail_usage("a command is missing");
    for (int id = 0; id < OPTION_COUNT; id++)
        if (arguments->options[id] && !(TAKES(id) & (command->options | COMMON_OPTIONS)))
            return fail_usage("%s does not take --%s", command->name, specs[id].name);
    if (arguments->n_operands < command->min_operands)
        return fail_usage("%s needs %s", command->name, command->operands);
    if (arguments->n_operands > command->max_operands)
        return fail_usage("unexpected argument %s",
                          phrase_quote(arguments->operands[command->max_operands]).text);
    return true;
}

bool arguments_parse(struct arguments *arguments, int argc, char **argv)
{
    if (!split_words(arguments, argc, argv))
        return false;
    if (arguments->n_operands && strcmp(arguments->operands[0], "help") == 0)
        arguments->options[OPTION_HELP] = take_operand(arguments);
    if (arguments->n_operands && !take_command(arguments))
        return false;
    return arguments->options[OPTION_HELP] || arguments->options[OPTION_VERSION] ||
           check_against_command(arguments);
}

static void print_options(unsigned options)
{
    puts("\nOptions:");
    for (int id = 0; id < OPTION_COUNT; id++) {
        const struct option_spec *spec = &specs[id];

        if (!(options & TAKES(id)))
            continue;
        int used = spec->letter ? printf("  -%c, ", spec->letter) : printf("  ");
        used += printf("--%s %s", spec->name, spec->value ? spec->value : "");
        printf("%*s%s\n", HELP_COLUMN - used, "", spec->help);
    }
}

static void print_overview(void)
{
    puts("Usage: tpier [--socket PATH] COMMAND [ARGUMENTS]\n\n"
         "Puts, gets, copies and inspects the tensors that a tensorpier daemon holds.\n\n"
         "Commands:");
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
        int used = printf("  %s %s", commands[i]->name, commands[i]->operands);

        printf("%*s%s\n", HELP_COLUMN - used, "", commands[i]->summary);
    }
    print_options(COMMON_OPTIONS);
    puts("\n'tpier COMMAND --help' describes a command.\n"
         "Exit status: 0 done, 1 failed, 2 wrong usage.");
}

void arguments_print_help(const struct command *command)
{
    if (!command) {
        print_overview();
        return;
    }
    printf("Usage: tpier %s [OPTIONS]%s%s\n\n%s.\n", command->name, *command->operands ? " " : "",
           command->operands, command->summary);
    if (command->details)
        printf("\n%s", command->details);
    print_options(command->options | TAKES(OPTION_SOCKET) | TAKES(OPTION_HELP));
}

bool arguments_device(const struct arguments *arguments, DLDevice *device)
{
    const char *name = arguments->options[OPTION_DEVICE];

    *device = (DLDevice){ 0 };
    return !name || tpier_device_parse(name, device) == TPIER_OK ||
           fail_usage("--device: %s", tpier_last_error());
}

bool arguments_connect(const struct arguments *arguments, tpier_connection **connection)
{
    return succeeded(tpier_connection_open(
        TPIER_OPTIONS(tpier_connection_options, .socket = arguments->options[OPTION_SOCKET],
                      .never_start = !arguments->command->starts_daemon),
        connection));
}
