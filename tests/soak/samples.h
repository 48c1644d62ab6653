/*
 * A sample is a tensor of bytes that equals a stretch of one random pattern, so that any process
 * can verify all of it. In a record, its name says which stretch.
 */
#pragma once

#include "tests/support/daemon.h"
#include "util/macros.h"

#define LARGEST_SAMPLE (16 * MIB)

enum {
    MOST_PARCEL_SAMPLES = 3
};

struct sample {
    tpier_tensor *tensor; /* NULL for none, as when the store was full */
    uint32_t start;
};

/* The arguments of a put or a send. It must not move. */
struct parcel {
    tpier_named_tensor tensors[MOST_PARCEL_SAMPLES];
    char names[MOST_PARCEL_SAMPLES][40];
    size_t count;
};

/* Before the first fork. With `on_devices`, some samples will be pinned or on a GPU. */
void samples_prepare(bool on_devices);

/* Whether this process copies to and from GPUs itself, or leaves that to the daemon. */
void samples_allow_cuda(bool allowed);

/* Whether a call succeeded. It may also be refused for want of room, which is counted. */
#define granted(call) check_granted(__FILE__, __LINE__, #call, call)
bool check_granted(const char *file, int line, const char *call, tpier_status status);

/* Each power of two is equally likely. */
int64_t random_size(struct random *random, int64_t least, int64_t most);

/* Mostly small, and mostly on the host. */
int64_t usual_size(struct random *random);
DLDevice usual_device(struct random *random);

const uint8_t *bytes_of(struct sample sample);
int64_t size_of(struct sample sample);
bool is_on_host(struct sample sample); /* false for none */

/* A zeroed tensor is verified to be so. Gives NULL if there is no room. */
tpier_tensor *try_alloc(tpier_connection *connection, DLDevice device, int64_t size, bool zeroed);

struct sample sample_new(tpier_connection *connection, struct random *random, DLDevice device,
                         int64_t size);
struct sample sample_fill(tpier_tensor *on_host, struct random *random);
struct sample sample_private(struct random *random, int64_t size);
struct sample sample_retain(struct sample sample);
void sample_verify(tpier_connection *connection, struct sample sample);
void sample_release(struct sample *sample);

/* Takes the sample over, unless it is none. */
void parcel_add(struct parcel *parcel, struct sample sample);
tpier_record *parcel_record(const struct parcel *parcel, const tpier_meta *meta, size_t n_meta);
void parcel_release(struct parcel *parcel);

/* Verifies each of a record's samples, and retains one. */
struct sample record_unpack(tpier_connection *connection, const tpier_record *record);
