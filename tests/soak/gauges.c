#include "tests/soak/gauges.h"

#include "tests/support/runner.h"
#include "util/macros.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MOST_HOST_SEGMENTS = 64
};

struct path {
    char text[48];
};

struct descriptors {
    uint64_t segments;
    uint64_t others;
    uint64_t shared_bytes;
    ino_t counted[MOST_HOST_SEGMENTS];
    size_t n_counted;
};

static struct path path_of(pid_t pid, const char *name)
{
    struct path path;

    snprintf(path.text, sizeof path.text, "/proc/%d/%s", pid, name);
    return path;
}

static bool is_host_segment(const char *text)
{
    return strstr(text, "/memfd:tensorpier ");
}

static bool is_segment(const char *text)
{
    return is_host_segment(text) || strstr(text, "/memfd:tensorpier-pinned ") ||
           strstr(text, "/memfd:simulated-gpu ");
}

/* A segment has more descriptors while it is on its way to clients. */
static void count_pages(struct descriptors *found, const struct stat *segment)
{
    for (size_t i = 0; i < found->n_counted; i++)
        if (found->counted[i] == segment->st_ino)
            return;
    require(found->n_counted < MOST_HOST_SEGMENTS);
    found->counted[found->n_counted++] = segment->st_ino;
    found->shared_bytes += (uint64_t)segment->st_blocks * S_BLKSIZE;
}

static struct descriptors read_descriptors(pid_t pid)
{
    DIR *listing = opendir(path_of(pid, "fd").text);
    struct descriptors found = { 0 };

    require(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        char target[256] = "";
        struct stat about;

        if (readlinkat(dirfd(listing), entry->d_name, target, sizeof target - 1) < 0)
            continue;
        found.segments += is_segment(target);
        found.others += !is_segment(target);
        if (is_host_segment(target) && fstatat(dirfd(listing), entry->d_name, &about, 0) == 0)
            count_pages(&found, &about);
    }
    closedir(listing);
    return found;
}

static void count_mappings(pid_t pid, struct reading *reading)
{
    FILE *maps = fopen(path_of(pid, "maps").text, "re");
    char line[1024];

    require(maps);
    while (fgets(line, sizeof line, maps))
        reading->gauges[is_segment(line) ? GAUGE_SEGMENTS : GAUGE_MAPPINGS]++;
    fclose(maps);
}

static uint64_t read_status(pid_t pid, const char *label)
{
    FILE *status = fopen(path_of(pid, "status").text, "re");
    char line[256];
    bool found = false;

    require(status);
    while (!found && fgets(line, sizeof line, status))
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(status);
    require(found);
    return strtoull(line + strlen(label), NULL, 10);
}

struct reading read_gauges(pid_t pid)
{
    const struct descriptors descriptors = read_descriptors(pid);
    struct reading reading = { {
        [GAUGE_ANONYMOUS] = read_status(pid, "RssAnon:") * KIB,
        [GAUGE_DESCRIPTORS] = descriptors.others,
        [GAUGE_SEGMENTS] = descriptors.segments,
        [GAUGE_THREADS] = read_status(pid, "Threads:"),
    } };

    count_mappings(pid, &reading);
    return reading;
}

/* Twice, since one pass could see a segment before it shrinks and another after that grows. */
uint64_t read_shared_bytes(pid_t pid)
{
    const uint64_t first = read_descriptors(pid).shared_bytes;
    const uint64_t second = read_descriptors(pid).shared_bytes;

    return MIN(first, second);
}
