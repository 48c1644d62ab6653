#pragma once

#include "daemon/journal/journal.h"

/*
 * Restores the keys and receipts of a journal whose header has been read, in the frozen segments.
 * Logs what is lost to damage, and fails only for want of memory. `reader` ends where to append.
 */
MUST_USE tpier_status journal_replay(struct journal *journal, struct peers *peers,
                                     struct journal_reader *reader, bool *is_damaged);
