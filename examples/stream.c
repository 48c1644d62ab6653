/*
 * Streams frames from one process to another. Start the two in either order:
 *
 *     cc stream.c $(pkg-config --cflags --libs tpier) -o stream
 *     ./stream send & ./stream receive
 */
#include <stdio.h>
#include <string.h>
#include <tpier.h>

enum {
    FRAMES = 100,
    HEIGHT = 1080,
    WIDTH = 1280
};

static void must(tpier_status status)
{
    if (status != TPIER_OK) {
        fprintf(stderr, "stream: %s\n", tpier_last_error());
        exit(EXIT_FAILURE); /* receivers are told that this sender died */
    }
}

static void send_frames(tpier_connection *pier)
{
    const tpier_tensor_spec spec = { { kDLUInt, 8, 1 }, 2, (const int64_t[]){ HEIGHT, WIDTH } };
    tpier_sender *sender;

    must(tpier_sender_open(pier, "frames", NULL, &sender));
    for (int i = 0; i < FRAMES; i++) {
        tpier_named_tensor frame = { .name = "" };
        void *pixels;

        must(tpier_sender_reserve(sender, &spec, 1, NULL, TPIER_FOREVER, &frame.tensor));
        must(tpier_tensor_data(frame.tensor, &pixels));
        memset(pixels, i, (size_t)HEIGHT * WIDTH);
        must(tpier_sender_send(sender, &frame, 1, NULL, TPIER_FOREVER));
        tpier_tensor_release(frame.tensor);
    }
    tpier_sender_release(sender);
}

static void receive_frames(tpier_connection *pier)
{
    tpier_receiver *receiver;
    tpier_record *record;
    tpier_status status;
    int frames = 0;
    int brightness = 0;

    must(tpier_receiver_open(pier, "frames", NULL, &receiver));
    while ((status = tpier_receiver_recv(receiver, TPIER_FOREVER, &record)) != TPIER_ERR_END) {
        void *pixels;

        must(status);
        must(tpier_tensor_data(tpier_record_find(record, ""), &pixels));
        brightness += *(const uint8_t *)pixels;
        frames++;
        tpier_record_release(record); /* the sender may now reuse its memory */
    }
    printf("%d frames, of mean brightness %.1f\n", frames, (double)brightness / frames);
    tpier_receiver_release(receiver);
}

int main(int argc, char **argv)
{
    const bool sends = argc == 2 && strcmp(argv[1], "send") == 0;
    tpier_connection *pier;

    if (!sends && (argc != 2 || strcmp(argv[1], "receive") != 0)) {
        fputs("Usage: stream send | receive\n", stderr);
        return 2;
    }
    must(tpier_connection_open(NULL, &pier));
    (sends ? send_frames : receive_frames)(pier);
    tpier_connection_release(pier);
    return EXIT_SUCCESS;
}
