#include "daemon/machine.h"

#include "util/macros.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static uint64_t read_limit(const char *path)
{
    FILE *file = fopen(path, "re");
    char text[32] = "";
    char *end;

    if (file) {
        if (!fgets(text, sizeof text, file))
            text[0] = '\0';
        fclose(file);
    }

    uint64_t limit = strtoull(text, &end, 10);
    return end == text ? UINT64_MAX : limit; /* missing, or "max" */
}

/* In a container the group's path may not exist, but the mount's own root then has the limit. */
static uint64_t tightest_above(const char *root, const char *mount, char *group, const char *file)
{
    uint64_t tightest = UINT64_MAX;

    for (;;) {
        char path[PATH_MAX];

        snprintf(path, sizeof path, "%s%s%s/%s", root, mount, group, file);

        uint64_t limit = read_limit(path);
        char *slash = strrchr(group, '/');
        tightest = MIN(tightest, limit);
        if (!slash)
            return tightest;
        *slash = '\0';
    }
}

uint64_t cgroup_memory_limit(const char *membership, const char *root)
{
    FILE *file = fopen(membership, "re");
    uint64_t tightest = UINT64_MAX;
    char line[PATH_MAX / 2];

    /* Each line is "ID:CONTROLLERS:GROUP", and version 2 names no controllers. */
    while (file && fgets(line, sizeof line, file)) {
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        uint64_t limit = UINT64_MAX;

        if (!group)
            continue;
        group[strcspn(group, "\n")] = '\0';
        if (!*controllers)
            limit = tightest_above(root, "", group, "memory.max");
        else if (strstr(controllers, "memory"))
            limit = tightest_above(root, "/memory", group, "memory.limit_in_bytes");
        tightest = MIN(tightest, limit);
    }
    if (file)
        fclose(file);
    return tightest;
}

uint64_t machine_memory(void)
{
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t allowed = cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup");

    return MIN(physical, allowed);
}

static uint64_t raise_limit(int resource)
{
    struct rlimit limit = { 0 };

    getrlimit(resource, &limit);
    if (setrlimit(resource, &(struct rlimit){ limit.rlim_max, limit.rlim_max }) == 0)
        return limit.rlim_max;
    return limit.rlim_cur;
}

void machine_unconfine(void)
{
    static const int resources[] = { RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE };
    cpu_set_t every_cpu;

    /* The kernel keeps to the cgroup's CPUs. */
    sched_setaffinity(0, sizeof every_cpu, memset(&every_cpu, 0xff, sizeof every_cpu));
    unsetenv("CUDA_VISIBLE_DEVICES");
    for (size_t i = 0; i < ARRAY_SIZE(resources); i++)
        raise_limit(resources[i]);
}

uint64_t machine_raise_fd_limit(void)
{
    return raise_limit(RLIMIT_NOFILE);
}
