/*
 * A shuttle gathers pieces of copies, and runs them on a stream of its own:
 *
 *     host view <-CPU-> pinned buffer <-DMA-> device buffer <-kernel-> device view
 *
 * The CPU only packs, and the GPU permutes and converts. Small pieces share one DMA in each
 * direction and one launch of the batch kernel. A flat piece in registered memory needs neither
 * buffer.
 */
#pragma once

#include "copy/device.h"
#include "copy/device/launch.h"

/* The most that a piece may have. */
#define SHUTTLE_HOST_BYTES (2 * MIB)
#define SHUTTLE_TERM_VALUES (32 * KIB)

struct shuttle;

MUST_USE tpier_status shuttle_new(struct kernel_set *kernels, struct shuttle **shuttle);
void shuttle_free(struct shuttle *shuttle);

/* An empty shuttle has room for any piece. */
bool shuttle_has_room(const struct shuttle *shuttle, const struct copy_layout *piece,
                      enum copy_route route);

/* Uses up the piece. One that is `alone` is not worth holding back for others to join. */
MUST_USE tpier_status shuttle_add(struct shuttle *shuttle, struct copy_layout *piece,
                                  enum copy_route route, bool alone);

/* Queues whatever was held back. */
MUST_USE tpier_status shuttle_flush(struct shuttle *shuttle);

/* Waits for what was flushed and, unless told to `abandon` it, unpacks. Always empties the shuttle.
 */
MUST_USE tpier_status shuttle_finish(struct shuttle *shuttle, bool abandon);

MUST_USE tpier_status shuttle_zero(struct shuttle *shuttle, uint64_t address, uint64_t size);
