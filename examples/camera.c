/*
 * A camera that writes its frames straight into shared memory, for camera_readers.py. Each pixel
 * has the frame's number, so that a torn frame would show. Kill it, and start it at another size.
 *
 *     cc camera.c $(pkg-config --cflags --libs tpier) -o camera
 *     for n in 0 1 2 3 4 5 6 7; do ./camera camera/$n 1080 1280 30 900 & done
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tpier.h>

#define SECOND 1000000000L

static void must(tpier_status status)
{
    if (status != TPIER_OK) {
        fprintf(stderr, "camera: %s\n", tpier_last_error());
        exit(EXIT_FAILURE);
    }
}

static long positive(const char *text)
{
    char *end;
    const long number = strtol(text, &end, 10);

    if (*end || number < 1) {
        fprintf(stderr, "camera: '%s' is not a positive number\n", text);
        exit(2);
    }
    return number;
}

static void await_shutter(struct timespec *last, long period)
{
    last->tv_sec += (last->tv_nsec + period) / SECOND;
    last->tv_nsec = (last->tv_nsec + period) % SECOND;
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, last, NULL);
}

int main(int argc, char **argv)
{
    if (argc != 6) {
        fputs("Usage: camera CHANNEL HEIGHT WIDTH FRAMES_A_SECOND FRAMES\n", stderr);
        return 2;
    }

    const int64_t shape[] = { positive(argv[2]), positive(argv[3]) };
    const tpier_tensor_spec spec = { { kDLUInt, 8, 1 }, 2, shape };
    const long period = SECOND / positive(argv[4]);
    const long frames = positive(argv[5]);
    tpier_connection *pier;
    tpier_sender *sender;
    struct timespec shutter;

    must(tpier_connection_open(NULL, &pier));
    must(tpier_sender_open(pier, argv[1], NULL, &sender));
    clock_gettime(CLOCK_MONOTONIC, &shutter);
    for (long i = 0; i < frames; i++) {
        tpier_named_tensor frame = { .name = "" };
        void *pixels;

        await_shutter(&shutter, period);
        must(tpier_sender_reserve(sender, &spec, 1, NULL, TPIER_FOREVER, &frame.tensor));
        must(tpier_tensor_data(frame.tensor, &pixels));
        memset(pixels, (uint8_t)i, (size_t)(shape[0] * shape[1]));
        must(tpier_sender_send(sender, &frame, 1, NULL, TPIER_FOREVER));
        tpier_tensor_release(frame.tensor);
    }
    tpier_sender_release(sender);
    tpier_connection_release(pier);
    return EXIT_SUCCESS;
}
