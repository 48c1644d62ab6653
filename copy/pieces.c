#include "copy/pieces.h"

#include "copy/plan.h"
#include "util/macros.h"

void pieces_init(struct pieces *pieces, const struct copy_layout *layout, int64_t room)
{
    struct copy_layout *whole = &pieces->whole;

    *whole = *layout;
    copy_layout_simplify(whole);
    if (!whole->rank)
        whole->dims[whole->rank++] = (struct copy_dim){ .extent = 1 };

    int cut = whole->rank - 1;
    for (; cut > 0 && whole->dims[cut].extent <= room; cut--)
        room /= whole->dims[cut].extent;

    pieces->cut = cut;
    pieces->portion = room;
    pieces->count = DIV_ROUND_UP(whole->dims[cut].extent, room);
    for (int i = 0; i < cut; i++)
        pieces->count *= whole->dims[i].extent;
}

void pieces_get(const struct pieces *pieces, int64_t index, struct copy_layout *piece)
{
    *piece = pieces->whole;
    for (int i = pieces->cut; i >= 0; i--) {
        struct copy_dim *dim = &piece->dims[i];
        int64_t portion = i == pieces->cut ? pieces->portion : 1;
        int64_t portions = DIV_ROUND_UP(dim->extent, portion);
        int64_t start = index % portions * portion;

        piece->dst += (uint64_t)(start * dim->dst);
        piece->src += (uint64_t)(start * dim->src);
        dim->extent = MIN(portion, dim->extent - start);
        index /= portions;
    }
}
