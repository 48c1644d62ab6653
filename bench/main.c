#include "bench/harness.h"
#include "util/macros.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(void);
    bool by_default;
} benchmarks[] = {
    { "get", bench_get, true },
    { "publish", bench_publish, true },
    { "copies", bench_host_copies, true },
    { "batches", bench_batches, true },
    { "idle", bench_idle, true },
    { "gpu", bench_gpu_copies, false },
};

static bool run_named(const char *name)
{
    for (size_t i = 0; i < ARRAY_SIZE(benchmarks); i++) {
        if (strcmp(name, benchmarks[i].name) == 0) {
            benchmarks[i].run();
            return true;
        }
    }
    return false;
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    for (size_t i = 0; argc == 1 && i < ARRAY_SIZE(benchmarks); i++)
        if (benchmarks[i].by_default)
            benchmarks[i].run();
    for (int i = 1; i < argc; i++) {
        if (!run_named(argv[i])) {
            fputs("Usage: bench [get | publish | copies | batches | idle | gpu]...\n", stderr);
            return 2;
        }
    }
    return all_targets_met() ? EXIT_SUCCESS : EXIT_FAILURE;
}
