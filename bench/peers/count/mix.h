/* Operations drawn at random, from post to completion, as ../../src/count/mix.rs has them. */
#pragma once

#include "harness.h"

enum { MIX_ROUND = 64, MOST_STEPS = 4096 };

enum operation {
    PUT_VALUE, PUT_SLICE, PUT_SPAN, PUT_WITH_SIGNAL, PUT_VECTORED, GET_VALUE, GET_SPAN, FETCH_ADD, COMPARE_SWAP
};
enum way { POST, START, COUNT };

struct step {
    unsigned operation, way;
    size_t peer, key, remote, local, len;
    uint64_t value;
};

/* The operations that have ended, of those that go by COUNT. */
static size_t counter;
/* The sum of the values that started operations have fetched. */
static uint64_t fetched;

static void add_to_counter(void *request, ucs_status_t status, __attribute__((unused)) void *data)
{
    OK(status);
    counter++;
    ucp_request_free(request);
}

/* Posts a step. A word that it fetches goes to `word`, which is in the sink. */
INLINE ucs_status_ptr_t post(const struct step *step, ucp_request_param_t *how, uint64_t *word)
{
    ucp_ep_h ep = peers[step->peer].ep;
    const struct key *key = &peers[step->peer].keys[step->key];
    uint64_t to = key->address + step->remote;
    switch (step->operation) {
    case PUT_WITH_SIGNAL:
        forget(ucp_put_nbx(ep, &step->value, 8, to, key->rkey, &PLAIN));
        return ucp_put_nbx(ep, &step->value, 8, to + 8, key->rkey, how);
    case PUT_VALUE:
        return ucp_put_nbx(ep, &step->value, 8, to, key->rkey, how);
    case PUT_SPAN:
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        how->memh = source.handle;
        __attribute__((fallthrough));
    case PUT_SLICE:
        return ucp_put_nbx(ep, (char *)source.words + step->local, step->len, to, key->rkey, how);
    case PUT_VECTORED: {
        size_t size = step->len / 4;
        const char *from = (char *)source.words + step->local;
        ucp_request_param_t plain = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = source.handle};
        for (size_t nth = 0; nth < 3; nth++)
            forget(ucp_put_nbx(ep, from + nth * size, size, to + (3 - nth) * size, key->rkey, &plain));
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        how->memh = source.handle;
        return ucp_put_nbx(ep, from + 3 * size, size, to, key->rkey, how);
    }
    case GET_VALUE:
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        how->memh = sink.handle;
        return ucp_get_nbx(ep, word, 8, to, key->rkey, how);
    case GET_SPAN:
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        how->memh = sink.handle;
        return ucp_get_nbx(ep, (char *)sink.words + step->local, step->len, to, key->rkey, how);
    case FETCH_ADD:
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        how->reply_buffer = word;
        return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &step->value, 1, to, key->rkey, how);
    default:
        how->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        how->reply_buffer = word;
        *word = step->value;
        /* The word's value in the pattern, which it has unless a step has changed it. */
        return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_CSWAP, &source.words[step->remote / 8], 1, to, key->rkey, how);
    }
}

NAMED void count_mix(const struct step *round)
{
    ucp_request_param_t how = {.cb.send = add_to_counter, .datatype = ucp_dt_make_contig(8)};
    ucs_status_ptr_t started[MIX_ROUND], flushes[TARGETS];
    const uint64_t *fetches[MIX_ROUND];
    size_t starts = 0, words = 0;
    for (size_t i = 0; i < MIX_ROUND; i++) {
        const struct step *step = &round[i];
        /* Beyond the part of the sink that the steps name. */
        uint64_t *word = &sink.words[MIX_SIZE / 8 + i];
        how.op_attr_mask = step->way == COUNT ? UCP_OP_ATTR_FIELD_CALLBACK : 0;
        ucs_status_ptr_t request = post(step, &how, word);
        CHECK(!UCS_PTR_IS_ERR(request));
        if (step->way == POST) {
            forget(request);
        } else if (step->way == COUNT) {
            counter += request == NULL;
        } else {
            if (request) started[starts++] = request;
            if (step->operation == GET_VALUE || step->operation >= FETCH_ADD) fetches[words++] = word;
        }
        /* Otherwise timing would decide in which order the peers' CQEs come. */
        skip_settle();
    }

    for (int peer = 0; peer < TARGETS; peer++) {
        flushes[peer] = ucp_ep_flush_nbx(peers[peer].ep, &PLAIN);
        skip_settle();
    }
    for (int peer = 0; peer < TARGETS; peer++) poll_for(flushes[peer]);
    for (size_t i = 0; i < starts; i++) {
        OK(ucp_request_check_status(started[i]));
        ucp_request_free(started[i]);
    }
    for (size_t i = 0; i < words; i++) fetched += *fetches[i];
}

static uint64_t add_sink_to(uint64_t checksum)
{
    for (size_t i = 0; i < MIX_SIZE / 8; i++) checksum = 31 * checksum + sink.words[i];
    return checksum;
}

/* Takes the steps twice, and counts the second time. */
static void mix(void)
{
    static struct step steps[MOST_STEPS];
    size_t count = 0, counted = 0;
    FILE *file = fopen("mix", "r");
    CHECK(file);
    for (struct step it; fscanf(file, "%u %u %zu %zu %zu %zu %zu %lu", &it.operation, &it.way, &it.peer, &it.key,
                                &it.remote, &it.local, &it.len, &it.value) == 8;) {
        CHECK(count < MOST_STEPS);
        steps[count++] = it;
        counted += it.way == COUNT;
    }
    fclose(file);

    memset(sink.words, 0, MIX_SIZE);
    settle();
    for (int pass = 0; pass < 2; pass++) {
        case_begins();
        for (size_t first = 0; first < count; first += MIX_ROUND) count_mix(&steps[first]);
    }
    release();
    case_ends(count);

    CHECK(counter == 2 * counted);
    uint64_t checksum = add_sink_to(fetched);
    for (const struct peer *peer = peers; peer < peers + TARGETS; peer++)
        for (const struct key *key = peer->keys; key < peer->keys + MIX_KEYS; key++) {
            await(ucp_get_nbx(peer->ep, sink.words, MIX_SIZE, key->address, key->rkey, &PLAIN));
            checksum = add_sink_to(checksum);
        }
    printf("checksum %lu\n", checksum);
}
