#include "daemon/journal/receipts.h"

#include "proto/message.h"
#include "util/system.h"

#include <stdlib.h>

static int compare_receipts(const struct kept_receipt *a, const struct kept_receipt *b)
{
    return COMPARE(a->receipt.session, b->receipt.session);
}

TREE_DEFINE(receipt_tree, kept_receipt, by_session, compare_receipts)

static struct kept_receipt *find(struct receipts *receipts, uint64_t session)
{
    return RB_FIND(receipt_tree, &receipts->by_session,
                   &(struct kept_receipt){ .receipt.session = session });
}

static void forget_before(struct receipts *receipts, int64_t time)
{
    struct kept_receipt *kept;
    struct kept_receipt *next;

    TAILQ_FOREACH_SAFE(kept, &receipts->by_age, by_age, next) {
        if (kept->noted_at >= time)
            break;
        RB_REMOVE(receipt_tree, &receipts->by_session, kept);
        TAILQ_REMOVE(&receipts->by_age, kept, by_age);
        receipts->count--;
        free(kept);
    }
}

void receipts_init(struct receipts *receipts)
{
    *receipts = (struct receipts){ 0 };
    TAILQ_INIT(&receipts->by_age);
}

void receipts_deinit(struct receipts *receipts)
{
    forget_before(receipts, NEVER);
}

tpier_status receipts_prepare(struct receipts *receipts, uint64_t session, int64_t now)
{
    forget_before(receipts, now - PROTO_RECALL_SECONDS * SECOND);
    if (!session || find(receipts, session))
        return TPIER_OK;

    struct kept_receipt *kept = malloc(sizeof *kept);
    if (!kept)
        return error_no_memory();
    *kept = (struct kept_receipt){ .receipt.session = session, .noted_at = now };
    TREE_INSERT(receipt_tree, &receipts->by_session, kept);
    TAILQ_INSERT_TAIL(&receipts->by_age, kept, by_age);
    receipts->count++;
    return TPIER_OK;
}

void receipts_note(struct receipts *receipts, const struct receipt *receipt, int64_t now)
{
    struct kept_receipt *kept = find(receipts, receipt->session);

    if (!kept)
        return;
    kept->receipt = *receipt;
    kept->noted_at = now;
    TAILQ_REMOVE(&receipts->by_age, kept, by_age);
    TAILQ_INSERT_TAIL(&receipts->by_age, kept, by_age);
}

struct receipt receipts_find(struct receipts *receipts, uint64_t session)
{
    const struct kept_receipt *kept = find(receipts, session);

    return kept ? kept->receipt : (struct receipt){ .session = session };
}
