/* Ends on the channel "c", and records of one tensor whose bytes are all alike. */
#pragma once

#include "tests/support/daemon.h"
#include "util/system.h"

#define SENDER(...) TPIER_OPTIONS(tpier_sender_options, __VA_ARGS__)
#define RECEIVER(...) TPIER_OPTIONS(tpier_receiver_options, __VA_ARGS__)
#define SEND(...) TPIER_OPTIONS(tpier_send_options, __VA_ARGS__)

/* For a wait that must end by itself: long, so that a busy machine does not fail the test. */
#define PATIENTLY (60 * SECOND)

tpier_sender *open_sender(tpier_connection *connection, const tpier_sender_options *options);
tpier_receiver *open_receiver(tpier_connection *connection, const tpier_receiver_options *options);

tpier_status try_reserve(tpier_sender *sender, DLDevice device, int64_t size, int64_t timeout,
                         tpier_tensor **tensor);
tpier_tensor *reserve_filled(tpier_sender *sender, int64_t size, int value);

tpier_status try_send(tpier_sender *sender, tpier_tensor *tensor, int64_t timeout);
void send_filled(tpier_sender *sender, int64_t size, int value);

/* Sends records of 8 bytes, with the values from `first` up to `end`. */
void send_range(tpier_sender *sender, int first, int end);

tpier_record *recv_record(tpier_receiver *receiver);
tpier_tensor *recv_tensor(tpier_receiver *receiver);
int recv_value(tpier_receiver *receiver);

/* The next records must have these values, and then there must be none for now. */
void expect_range(tpier_receiver *receiver, int first, int end);

/* The status of a receive that must give no record. */
tpier_status recv_nothing(tpier_receiver *receiver, int64_t timeout);

void assert_store_empties(tpier_connection *connection);
