#include "tests/sim/driver/settings.h"

#include "tests/sim/driver/sim.h"
#include "util/text.h"

#include <stdlib.h>

struct settings settings;

static uint64_t read_number(const char *name, uint64_t fallback, uint64_t most)
{
    const char *text = getenv(name);
    uint64_t value = fallback;

    if (text && (!text_parse_bytes(text, &value) || value > most))
        sim_abort("%s=%s is not a number from 0 to %llu", name, text, (unsigned long long)most);
    return value;
}

/* The list ends at the first entry that is not a device's index. A repeated one hides them all. */
static int parse_visible(const char *list, long installed)
{
    unsigned seen = 0;
    int count = 0;

    for (;;) {
        char *end;
        long index = strtol(list, &end, 10);

        if (end == list || index < 0 || index >= installed)
            return count;
        if (seen & 1U << index)
            return 0;
        seen |= 1U << index;
        settings.visible[count++] = (int)index;
        if (*end != ',')
            return count;
        list = end + 1;
    }
}

void settings_read(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int installed = (int)read_number("TPIER_SIM_DEVICES", 2, MAX_DEVICES);

    for (int i = 0; i < installed; i++)
        settings.visible[i] = i;
    settings.visible_count = visible ? parse_visible(visible, installed) : installed;
    settings.memory = read_number("TPIER_SIM_MEMORY", 16 * GIB, 1024 * GIB);
    settings.delay = (int64_t)read_number("TPIER_SIM_DELAY_US", 200, UINT32_MAX) * 1000;
    settings.failing_launch = read_number("TPIER_SIM_FAIL_LAUNCH", 0, UINT32_MAX);
}
