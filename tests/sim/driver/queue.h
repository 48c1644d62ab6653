/* All of the process's unfinished work, in the order of its queueing, and what must follow what. */
#pragma once

#include "tests/sim/driver/context.h"

/* Names a piece of work, even once it is gone. Later work has a greater one, and none has 0. */
typedef uint64_t work_ticket;

/* Each kind of work begins with this, in one block from sim_new(). */
struct work {
    /* Runs on the stream's thread, without the lock. A failure is sticky. NULL only marks a place.
     */
    CUresult (*run)(struct work *work);
    const struct resource *uses[3]; /* what must outlive it */
    work_ticket after;              /* of another stream's, which must finish first; or 0 */

    TAILQ_ENTRY(work) link;
    CUstream stream;
    work_ticket ticket;
    int64_t due;
};

work_ticket queue_add(struct work *work, CUstream stream);

/* Frees the work, and wakes those who wait for it. */
void queue_finish(struct work *work);

/* NULL if the stream has no work. */
struct work *queue_first_of(CUstream stream);

bool queue_has(work_ticket ticket);
bool queue_has_work_of(CUcontext context);
bool queue_has_work_up_to(CUcontext context, work_ticket up_to);
work_ticket queue_last_ticket(void);
bool queue_uses(const struct resource *resource);

/* Whether work added to the stream now would have to wait. */
bool queue_holds_up(CUstream stream);

/* These give up the lock, and wait for nothing that is queued meanwhile. */
void queue_wait_for(work_ticket ticket);
void queue_wait_for_turn(const struct work *work);
void queue_wait_for_context(CUcontext context);
void queue_wait_up_to(CUcontext context, work_ticket up_to);
