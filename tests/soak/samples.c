#include "tests/soak/samples.h"

#include "tests/soak/board.h"
#include "tests/support/gpu_work.h"

#include <inttypes.h>
#include <stdio.h>

#define LAST_START MIB

static uint8_t pattern[LAST_START + LARGEST_SAMPLE];
static uint8_t downloaded[LARGEST_SAMPLE];
static bool uses_devices;
static bool uses_cuda;

void samples_prepare(bool on_devices)
{
    struct random random = random_seeded(0);

    random_fill(&random, pattern, sizeof pattern);
    memset(downloaded, 0, sizeof downloaded); /* or its pages would count as growth */
    uses_devices = on_devices;
}

void samples_allow_cuda(bool allowed)
{
    uses_cuda = allowed;
}

/* Reads a size as the daemon writes it, such as "12.5 MiB". */
static double parse_bytes(const char *text)
{
    char *unit;
    const double number = strtod(text, &unit);

    return number * (double)(unit[1] == 'M' ? MIB : unit[1] == 'K' ? KIB : 1);
}

/* Only the message tells how full the store was at that very moment. */
static void count_refusal(const char *message)
{
    const enum memory_kind kind = strstr(message, "--pinned-limit")   ? PINNED_MEMORY
                                  : strstr(message, "--device-limit") ? GPU_MEMORY
                                                                      : HOST_MEMORY;
    struct allocations *allocations = &board->allocations[kind];

    allocations->refused++;
    if (!strstr(message, "fragmented"))
        return;

    const char *used = strstr(message, ", where ");
    const char *limit = strstr(message, "limit of ");
    require(used && limit);
    allocations->fragmented++;
    allocations->fragmented_early +=
        parse_bytes(used + strlen(", where ")) < parse_bytes(limit + strlen("limit of ")) / 2;
}

bool check_granted(const char *file, int line, const char *call, tpier_status status)
{
    if (status == TPIER_ERR_FULL)
        count_refusal(tpier_last_error());
    else
        check_status(file, line, call, status, TPIER_OK, "");
    return status == TPIER_OK;
}

int64_t random_size(struct random *random, int64_t least, int64_t most)
{
    const int64_t doublings = __builtin_clzll((uint64_t)least) - __builtin_clzll((uint64_t)most);
    const int64_t bottom = least << random_between(random, 0, doublings - 1);

    return random_between(random, bottom, MIN(2 * bottom, most));
}

int64_t usual_size(struct random *random)
{
    const int64_t percentile = random_between(random, 0, 99);

    if (percentile < 88)
        return random_size(random, 1, 64 * KIB);
    return percentile < 99 ? random_size(random, 64 * KIB, MIB)
                           : random_size(random, MIB, LARGEST_SAMPLE);
}

DLDevice usual_device(struct random *random)
{
    const DLDevice others[] = { PINNED, PINNED, GPU(0), GPU(1) };
    const size_t choice = (size_t)random_between(random, 0, 31);

    return uses_devices && choice < ARRAY_SIZE(others) ? others[choice] : HOST;
}

const uint8_t *bytes_of(struct sample sample)
{
    return pattern + sample.start;
}

int64_t size_of(struct sample sample)
{
    return (int64_t)tpier_tensor_describe(sample.tensor)->nbytes;
}

static tpier_tensor *wrap(uint8_t *bytes, int64_t size)
{
    tpier_tensor *tensor = NULL;

    assert_ok(tpier_tensor_import(&(DLTensor){ bytes, HOST, 1, UINT8, &size }, NULL, &tensor));
    return tensor;
}

static enum memory_kind kind_of(const tpier_tensor *tensor)
{
    const tpier_tensor_info *info = tpier_tensor_describe(tensor);

    if (info->device_type == kDLCUDA)
        return GPU_MEMORY;
    return info->pinned ? PINNED_MEMORY : HOST_MEMORY;
}

bool is_on_host(struct sample sample)
{
    return sample.tensor && kind_of(sample.tensor) != GPU_MEMORY;
}

tpier_tensor *try_alloc(tpier_connection *connection, DLDevice device, int64_t size, bool zeroed)
{
    const tpier_alloc_options options = { sizeof options, device, zeroed };
    tpier_tensor *tensor = NULL;

    if (!granted(tpier_tensor_alloc(connection, UINT8, 1, &size, &options, &tensor)))
        return NULL;
    board->allocations[kind_of(tensor)].granted++;
    if (zeroed && kind_of(tensor) != GPU_MEMORY)
        require(is_filled(connection, tensor, 0));
    return tensor;
}

struct sample sample_fill(tpier_tensor *on_host, struct random *random)
{
    const struct sample sample = { on_host, (uint32_t)random_between(random, 0, LAST_START) };

    memcpy(data_of(on_host), bytes_of(sample), (size_t)size_of(sample));
    return sample;
}

struct sample sample_private(struct random *random, int64_t size)
{
    const uint32_t start = (uint32_t)random_between(random, 0, LAST_START);

    return (struct sample){ wrap(pattern + start, size), start };
}

static struct sample sample_on_host(tpier_connection *connection, struct random *random,
                                    DLDevice device, int64_t size, bool zeroed)
{
    tpier_tensor *tensor = try_alloc(connection, device, size, zeroed);

    return tensor ? sample_fill(tensor, random) : (struct sample){ 0 };
}

struct sample sample_new(tpier_connection *connection, struct random *random, DLDevice device,
                         int64_t size)
{
    const bool zeroed = random_between(random, 0, 9) == 0;

    if (device.device_type != kDLCUDA)
        return sample_on_host(connection, random, device, size, zeroed);

    struct sample source = uses_cuda ? sample_private(random, size)
                                     : sample_on_host(connection, random, HOST, size, false);
    struct sample sample = { .start = source.start };

    if (source.tensor)
        sample.tensor = try_alloc(connection, device, size, zeroed);
    if (sample.tensor)
        assert_ok(tpier_tensor_copy(sample.tensor, source.tensor, NULL));
    sample_release(&source);
    return sample;
}

struct sample sample_retain(struct sample sample)
{
    if (sample.tensor)
        tpier_tensor_retain(sample.tensor);
    return sample;
}

/* Gives NULL if the daemon would have to do it, and has no room. */
static tpier_tensor *download(tpier_connection *connection, struct sample sample)
{
    tpier_tensor *on_host = uses_cuda ? wrap(downloaded, size_of(sample))
                                      : try_alloc(connection, HOST, size_of(sample), false);

    if (on_host)
        assert_ok(tpier_tensor_copy(on_host, sample.tensor, NULL));
    return on_host;
}

void sample_verify(tpier_connection *connection, struct sample sample)
{
    if (!sample.tensor)
        return;

    const enum memory_kind kind = kind_of(sample.tensor);
    tpier_tensor *on_host =
        kind == GPU_MEMORY ? download(connection, sample) : tpier_tensor_retain(sample.tensor);
    if (!on_host)
        return;

    if (memcmp(data_of(on_host), bytes_of(sample), (size_t)size_of(sample)) != 0)
        ck_abort_msg("a tensor of %" PRId64 " bytes has the wrong values", size_of(sample));
    tpier_tensor_release(on_host);
    board->tallies[TALLY_VERIFIED]++;
    board->tallies[TALLY_VERIFIED_ON_GPU] += kind == GPU_MEMORY;
    board->tallies[TALLY_VERIFIED_PINNED] += kind == PINNED_MEMORY;
}

void sample_release(struct sample *sample)
{
    tpier_tensor_release(sample->tensor);
    *sample = (struct sample){ 0 };
}

void parcel_add(struct parcel *parcel, struct sample sample)
{
    if (!sample.tensor)
        return;

    char *name = parcel->names[parcel->count];
    snprintf(name, sizeof parcel->names[0], "%07" PRIu32 " %08" PRId64 " %zu", sample.start,
             size_of(sample), parcel->count);
    parcel->tensors[parcel->count++] = (tpier_named_tensor){ name, sample.tensor };
}

tpier_record *parcel_record(const struct parcel *parcel, const tpier_meta *meta, size_t n_meta)
{
    tpier_record *record = NULL;

    assert_ok(tpier_record_new(parcel->tensors, parcel->count, meta, n_meta, &record));
    return record;
}

void parcel_release(struct parcel *parcel)
{
    while (parcel->count)
        tpier_tensor_release(parcel->tensors[--parcel->count].tensor);
}

struct sample record_unpack(tpier_connection *connection, const tpier_record *record)
{
    const tpier_record_info *info = tpier_record_describe(record);
    struct sample sample = { 0 };

    for (size_t i = 0; i < info->n_tensors; i++) {
        char *size;

        sample.tensor = info->tensors[i].tensor;
        sample.start = (uint32_t)strtoul(info->tensors[i].name, &size, 10);
        require(sample.start <= LAST_START && strtol(size, NULL, 10) == size_of(sample));
        sample_verify(connection, sample);
    }
    return sample_retain(sample);
}
