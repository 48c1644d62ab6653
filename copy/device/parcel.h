/*
 * What crosses the bus for a piece of a copy: its host side and its terms, each packed densely in
 * the order of the piece's dimensions, with nothing repeated for a broadcast.
 */
#pragma once

#include "copy/layout.h"

#include <stdbool.h>

/* The two addresses of a place in a staging buffer. */
struct staging {
    void *pinned;
    uint64_t device;
};

/* For the source, or else for the destination. */
uint64_t parcel_size(const struct copy_layout *piece, bool of_source);

/* Packs the source, and points the piece at where it will be on the device. */
void parcel_pack_source(struct copy_layout *piece, struct staging at);

/* Points the piece's destination at the device's buffer, and gives the host's copy from there on.
 */
void parcel_divert_destination(struct copy_layout *piece, struct staging at,
                               struct copy_layout *unpacking);

/* Once the parcel has reached the pinned buffer. */
void parcel_unpack(const struct copy_layout *unpacking);

/* For an affine piece: both terms, in the form that a `struct conversion` wants. */
uint64_t parcel_terms_size(const struct copy_layout *piece);
void parcel_pack_terms(struct copy_layout *piece, struct staging at);
