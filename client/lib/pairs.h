/* The arguments of a copy, checked in full. Either the daemon or this process then runs them. */
#pragma once

#include "client/lib/tensor.h"
#include "copy/copy.h"

struct pairs {
    const tpier_copy_pair *items;
    size_t count;
    struct copy_affine affine;

    /* What checking has found. */
    uint64_t gpus;   /* where this process may have work queued on their memory */
    bool is_private; /* some of that memory is not the daemon's */
};

/* Pairs without elements are checked, and then left out. */
static inline bool pair_is_empty(const tpier_copy_pair *pair)
{
    return !pair->dst->info.nbytes;
}
