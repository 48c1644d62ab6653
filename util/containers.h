/* Intrusive lists and red-black trees, from libbsd's headers. Nothing of libbsd is linked. */
#pragma once

#include <bsd/sys/queue.h>
#include <bsd/sys/tree.h>

/* RB_GENERATE_STATIC needs `__unused`, which libbsd cannot define beside glibc. */
#define TREE_DEFINE(name, type, field, compare) \
    RB_GENERATE_INTERNAL(name, type, field, compare, __attribute__((unused)) static)
