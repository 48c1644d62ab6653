/*
 * Blocks, and the ledger of what one connection holds.
 *
 * A block is the memory under any number of tensors. It is either shared, and then counts the
 * holds that the daemon has given for it, or foreign: memory of the caller's with a deleter.
 */
#pragma once

#include "gpu/registry.h"
#include "proto/record.h"
#include "util/containers.h"

#include <stdatomic.h>
#include <tpier.h>

struct segment {
    RB_ENTRY(segment) link;
    uint64_t id;
    uint64_t size;
    struct uuid gpu;
    int fd; /* on the host; -1 if it was lost on the way */
    struct gpu_handle handle;
    int ordinal; /* of its GPU, once it is open */

    /* Mapped on first use. A GPU has one address, the writable one. Read without the lock. */
    _Atomic uint64_t read_only_address;
    _Atomic uint64_t writable_address;

    RB_HEAD(block_tree, block) blocks; /* by base */
    uint64_t n_blocks;                 /* with those that are draining */
    int64_t idle_since;
    bool offered; /* UNMAPPED has been sent */
};

struct block {
    atomic_size_t references;
    struct block_address address; /* a foreign block has only a size */
    bool on_gpu;

    tpier_connection *connection; /* NULL if it is foreign */
    struct segment *segment;
    RB_ENTRY(block) link;
    LIST_ENTRY(block) draining_link;
    uint64_t holds;
    bool writable;

    uint64_t foreign_base;
    int foreign_ordinal;
    const struct block *origin; /* of a copy-on-write mapping, which keeps it alive */
    void (*deleter)(void *context);
    void *context;
};

LIST_HEAD(block_list, block);

/* All zeros is an empty ledger. */
struct ledger {
    RB_HEAD(segment_tree, segment) segments;
    struct buffer releases;     /* not yet queued: pairs of a block and a count */
    struct block_list draining; /* released, but this process's kernels may still use them */
    bool may_offer;             /* some segment may be due an UNMAPPED */
};

static inline struct block *block_ref(struct block *block)
{
    atomic_fetch_add_explicit(&block->references, 1, memory_order_relaxed);
    return block;
}

/* Without the connection's lock. */
void block_unref(struct block *block);

/* The address of its first byte, mapping its segment if need be. Without the lock. */
MUST_USE tpier_status block_map(const struct block *block, bool writable, uint64_t *base);

/* The ordinal of its GPU in this process. Initialises CUDA. */
MUST_USE tpier_status block_ordinal(const struct block *block, int *ordinal);

/* A bit for its GPU's ordinal if this process could have queued work on the block, or else 0. */
uint64_t block_gpu_mask(const struct block *block);

/* Waits for this process's work on each GPU in a mask. */
MUST_USE tpier_status await_gpus(uint64_t mask);

/* The rest need the connection's lock. */

void ledger_deinit(struct ledger *ledger);

/* Takes `fd`. */
MUST_USE tpier_status ledger_add_host_segment(struct ledger *ledger,
                                              const struct msg_host_segment *event, int fd);
MUST_USE tpier_status ledger_add_cuda_segment(struct ledger *ledger,
                                              const struct msg_cuda_segment *event);
MUST_USE tpier_status ledger_remove_segment(struct ledger *ledger, uint64_t id);

/* Turns a hold that came in a reply into a reference. On failure the hold is given back. */
MUST_USE tpier_status ledger_accept(tpier_connection *connection,
                                    const struct block_address *address, bool writable,
                                    struct block **block);
void ledger_decline(tpier_connection *connection, const struct block_address *address);

/* Releases a block that has no references and is out of its segment's tree, and frees it. */
void ledger_release(tpier_connection *connection, struct block *block);

/* Queues the releases that wait, and offers back the segments that are of no more use. */
void ledger_queue_notices(tpier_connection *connection);

/* Forgets the holds on the present blocks, so that they are never released. */
void ledger_keep_for_good(struct ledger *ledger);

/* In a forked child: forgets what belonged to the parent's threads and CUDA contexts. */
void ledger_after_fork(struct ledger *ledger);

/* In a forked child: lists the blocks that it holds, and drops the segments that have none. */
void ledger_resume(struct ledger *ledger, struct buffer *ids);

struct mapped_range {
    uint64_t start;
    uint64_t size;
    bool on_gpu;
};

/* Gives a reference to the held block whose mapping contains a range, or NULL. */
struct block *ledger_find(struct ledger *ledger, struct mapped_range range, uint64_t *base,
                          bool *writable);

/* Iterates over the segments. NULL starts, and ends. */
struct segment *ledger_next_segment(struct ledger *ledger, struct segment *previous);

/* Takes a block whose last reference has gone out of its segment's tree. */
void ledger_unlist(struct block *block);
