#include "client/lib/arguments.h"
#include "client/lib/tensor.h"
#include "util/system.h"

#include <sys/mman.h>
#include <unistd.h>

/* A quarter of the kernel's default for a process, since without mappings malloc() fails too. */
enum {
    MAX_MAPPINGS = 16384
};

static atomic_int n_mappings;

/* A foreign block, whose memory is a private mapping of a shared one. */
struct private_mapping {
    tpier_tensor *original;
    void *address;
    size_t size;
};

static void unmap(void *context)
{
    struct private_mapping *mapping = context;

    if (mapping->address)
        munmap(mapping->address, mapping->size);
    tpier_tensor_release(mapping->original);
    free(mapping);
    n_mappings--;
}

static tpier_status map_view(struct private_mapping *mapping, struct block *block,
                             struct view *view)
{
    const struct block *origin = mapping->original->block;
    const struct view_reach reach = view_reach(view);
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    const uint64_t start = origin->address.base + view->byte_offset + (uint64_t)reach.low;
    const uint64_t length = (uint64_t)(reach.high - reach.low);
    uint64_t shared_base;

    /* The shared mapping checks the segment's seals. */
    tpier_status status = tensor_map(mapping->original, &shared_base);
    mapping->size = ROUND_UP(start % page + length, page);
    if (!status)
        status = map_huge_aligned(origin->segment->fd, start - start % page, mapping->size,
                                  MAPPING_COPY_ON_WRITE, &mapping->address);

    view->byte_offset = (uint64_t)-reach.low;
    *block = (struct block){
        .references = 1,
        .address.size = length,
        .foreign_base = (uintptr_t)mapping->address + start % page,
        .origin = origin,
        .deleter = unmap,
        .context = mapping,
    };
    return status;
}

tpier_status tpier_tensor_copy_on_write(tpier_tensor *tensor, tpier_tensor **view)
{
    struct view geometry;

    REQUIRE(tensor);
    REQUIRE(view);
    if (!tensor->info.shared || tensor->block->on_gpu || !tensor->info.nbytes)
        return error_set(
            TPIER_ERR_UNSUPPORTED,
            "only a tensor with elements in the daemon's host memory can be copied on write");

    struct private_mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping)
        return error_no_memory();
    mapping->original = tpier_tensor_retain(tensor);
    tensor_get_view(tensor, &geometry);

    struct block *block = malloc(sizeof *block);
    tpier_status status;
    if (++n_mappings > MAX_MAPPINGS)
        status = error_set(TPIER_ERR_LIMIT,
                           "this process is at its limit of %d copy-on-write views", MAX_MAPPINGS);
    else
        status = block ? map_view(mapping, block, &geometry) : error_no_memory();
    if (!status)
        status = tensor_new(block, &geometry, false, view);
    if (status) {
        unmap(mapping);
        free(block);
    }
    return status;
}
