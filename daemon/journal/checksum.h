#pragma once

#include "util/bytes.h"

/* CRC-32C, as in iSCSI and ext4. For the event loop's thread. */
uint32_t checksum_of(struct span bytes);
