#include "tests/soak/worker.h"

enum {
    LONGEST_SIDE = 512,
    LONGEST_SIDE_ON_GPU = 32, /* simulated kernels are slow */
    MOST_PAIRS = 64
};

/* The bytes of `flat` as a matrix of `rows` by `columns`, transposed if so asked. */
static tpier_tensor *matrix_of(const tpier_tensor *flat, int64_t rows, int64_t columns,
                               bool transposed)
{
    tpier_tensor *matrix = NULL;

    assert_ok(tpier_tensor_as_strided(
        flat, DIMS(rows, columns), transposed ? INT64S(1, rows) : INT64S(columns, 1), 0, &matrix));
    return matrix;
}

static bool transpose(tpier_tensor *dst, const tpier_tensor *src, int64_t rows, int64_t columns)
{
    tpier_tensor *to = matrix_of(dst, rows, columns, true);
    tpier_tensor *from = matrix_of(src, rows, columns, false);
    const bool done = granted(tpier_tensor_copy(to, from, NULL));

    tpier_tensor_release(from);
    tpier_tensor_release(to);
    board->tallies[TALLY_TRANSPOSES] += done;
    return done;
}

static void verify_transposed(const tpier_tensor *tensor, struct sample source, int64_t rows,
                              int64_t columns)
{
    const uint8_t *found = data_of(tensor);
    const uint8_t *expected = bytes_of(source);

    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            require(found[column * rows + row] == expected[row * columns + column]);
}

/* Into a new tensor, and then back in place, which takes a temporary. */
void step_transpose(struct worker *worker)
{
    const DLDevice from = usual_device(&worker->random);
    const DLDevice to = usual_device(&worker->random);
    const bool on_gpu = from.device_type == kDLCUDA || to.device_type == kDLCUDA;
    const int64_t longest = on_gpu ? LONGEST_SIDE_ON_GPU : LONGEST_SIDE;
    const int64_t rows = random_size(&worker->random, 1, longest);
    const int64_t columns = random_between(&worker->random, 1, longest);
    struct sample source =
        !on_gpu && one_in(worker, 4)
            ? sample_private(&worker->random, rows * columns)
            : sample_new(worker->connection, &worker->random, from, rows * columns);
    struct sample copy = { try_alloc(worker->connection, to, rows * columns, false), source.start };

    if (source.tensor && copy.tensor && transpose(copy.tensor, source.tensor, rows, columns)) {
        if (to.device_type != kDLCUDA)
            verify_transposed(copy.tensor, source, rows, columns);
        if (transpose(copy.tensor, copy.tensor, columns, rows))
            shelve(worker, sample_retain(copy));
    }
    sample_release(&copy);
    sample_release(&source);
}

/* Pair i has the elements from i on, `count` apart. */
static void interleave(tpier_copy_pair *pairs, int64_t count, const tpier_tensor *dst,
                       const tpier_tensor *src)
{
    for (int64_t i = 0; i < count; i++) {
        tpier_tensor *from = NULL;

        assert_ok(tpier_tensor_slice(dst, 0, i, TPIER_SLICE_OPEN, count, &pairs[i].dst));
        assert_ok(tpier_tensor_slice(src, 0, i, TPIER_SLICE_OPEN, count, &from));
        pairs[i].src = from;
    }
}

/* The copies are waited for at once, or after all else is released, or never. */
void step_copy_many(struct worker *worker)
{
    const int64_t count = random_size(&worker->random, 1, MOST_PAIRS);
    const int64_t size = random_size(&worker->random, MOST_PAIRS, 256 * KIB);
    struct sample source = one_in(worker, 4)
                               ? sample_private(&worker->random, size)
                               : sample_new(worker->connection, &worker->random, HOST, size);
    struct sample copy = { try_alloc(worker->connection, HOST, size, false), source.start };
    tpier_copy_pair pairs[MOST_PAIRS];
    tpier_job *job = NULL;
    bool done = false;

    if (source.tensor && copy.tensor) {
        interleave(pairs, count, copy.tensor, source.tensor);
        done = granted(tpier_tensor_copy_many(worker->connection, pairs, (size_t)count, NULL,
                                              one_in(worker, 2) ? &job : NULL));
        for (int64_t i = 0; i < count; i++) {
            tpier_tensor_release(pairs[i].dst);
            tpier_tensor_release((tpier_tensor *)pairs[i].src);
        }
    }
    sample_release(&source);
    if (job)
        done = !one_in(worker, 4) && granted(tpier_job_wait(job, TPIER_FOREVER));
    tpier_job_release(job);
    if (done)
        shelve(worker, sample_retain(copy));
    board->tallies[TALLY_BATCHES] += done;
    sample_release(&copy);
}

/* A host tensor goes out through DLPack and comes in again, and a private view is scribbled on. */
void step_export(struct worker *worker)
{
    struct sample sample = from_shelf(worker);

    if (is_on_host(sample)) {
        struct sample imported = { .start = sample.start };
        DLManagedTensor *exported = NULL;
        tpier_tensor *private = NULL;

        assert_ok(tpier_tensor_copy_on_write(sample.tensor, &private));
        *(uint8_t *)data_of(private) ^= 0xff;
        tpier_tensor_release(private);

        assert_ok(tpier_tensor_export_managed(sample.tensor, &exported));
        assert_ok(tpier_tensor_import_managed(exported, &imported.tensor));
        shelve(worker, imported);
    }
    sample_release(&sample);
}
