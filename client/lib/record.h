#pragma once

#include "client/lib/tensor.h"
#include "proto/message.h"

/* One allocation: this, then its tensors, its metadata and all of their text. */
struct tpier_record {
    tpier_record_info info;
};

/*
 * Makes a record of a reply, with the connection's lock. Even on failure `*record` may be set, and
 * must be released once the lock is dropped.
 */
MUST_USE tpier_status record_accept(tpier_connection *connection, const struct msg_record *reply,
                                    tpier_record **record);

/* Gives back every hold in a reply, with the lock. */
MUST_USE tpier_status record_decline(tpier_connection *connection, const struct msg_record *reply);
