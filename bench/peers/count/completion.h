/* An operation's whole life, and a flush, as ../../src/count/completion.rs has them. */
#pragma once

#include "posting.h"

enum { LIFE_ROUND = 16 };

INLINE void complete(ucs_status_ptr_t request)
{
    skip_settle();
    poll_for(request);
}

/* Only a flush tells that a put has reached the target. */
NAMED void count_life_put(struct work work)
{
    for (size_t i = 0; i < work.count; i++) {
        put_word(&work, 8 * i, i + 1);
        complete(ucp_ep_flush_nbx(work.ep, &PLAIN));
    }
}

NAMED void count_life_get(struct work work)
{
    ucp_request_param_t how = with_handle(&sink);
    for (size_t i = 0; i < work.count; i++) {
        complete(ucp_get_nbx(work.ep, &sink.words[i], 8, work.key.address + 8 * i, work.key.rkey, &how));
        CHECK(sink.words[i] == i + 1);
    }
}

NAMED void count_life_add(struct work work)
{
    ucp_request_param_t how = fetching_into(NULL);
    for (size_t i = 0; i < work.count; i++) {
        uint64_t value = i + 1, to = work.key.address + 8 * i;
        how.reply_buffer = &sink.words[i];
        complete(ucp_atomic_op_nbx(work.ep, UCP_ATOMIC_OP_ADD, &value, 1, to, work.key.rkey, &how));
        CHECK(sink.words[i] == i + 1);
    }
}

NAMED void count_flush(ucp_ep_h ep)
{
    complete(ucp_ep_flush_nbx(ep, &PLAIN));
}

/* The puts are not counted. */
static void put_and_flush(struct work work)
{
    for (size_t first = 0; first < work.count * work.len; first += work.len) {
        for (size_t i = first; i < first + work.len; i++) put_word(&work, 8 * i, i + 1);
        count_flush(work.ep);
    }
}

static void run_completion(void (*round)(struct work), enum effect effect, size_t words)
{
    for (int turn = 0; turn < 2; turn++) {
        prepare(effect, LIFE_ROUND * words);
        case_begins();
        round((struct work){LIFE_ROUND, words, peers[0].ep, peers[0].keys[KEYS - 1], NULL});
        verify(effect, LIFE_ROUND * words);
    }
    case_ends(LIFE_ROUND);
}

/* Counts the case of this name, if it is one of these. */
static void completion(const char *wanted)
{
    if (!strcmp(wanted, "life_put")) run_completion(count_life_put, WRITE, 1);
    if (!strcmp(wanted, "life_get")) run_completion(count_life_get, READ, 1);
    if (!strcmp(wanted, "life_add")) run_completion(count_life_add, ADD, 1);
    if (!strcmp(wanted, "flush_1")) run_completion(put_and_flush, WRITE, 1);
    if (!strcmp(wanted, "flush_64")) run_completion(put_and_flush, WRITE, 64);
}
