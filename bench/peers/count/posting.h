/* The cost of posting each kind of operation, as ../../src/count/posting.rs has it. */
#pragma once

#include "harness.h"

enum { IDLE_ROUND = 16, PIECES = 16 };

struct piece {
    size_t offset, len;
    const void *data;
};

/* What a loop is given, at run time. */
struct work {
    size_t count, len;
    ucp_ep_h ep;
    struct key key;
    const struct piece *pieces;
};

/* An 8-byte put has copied its value by the time it returns, or else this fails. */
INLINE void put_word(const struct work *work, size_t offset, uint64_t value)
{
    CHECK(!ucp_put_nbx(work->ep, &value, 8, work->key.address + offset, work->key.rkey, &PLAIN));
}

/* Each takes its loop's parameters, which are made once. */
INLINE void put(const struct work *work, __attribute__((unused)) ucp_request_param_t *how, size_t i)
{
    put_word(work, 8 * i, i + 1);
}

INLINE void get(const struct work *work, const ucp_request_param_t *how, size_t i)
{
    forget(ucp_get_nbx(work->ep, &sink.words[i], 8, work->key.address + 8 * i, work->key.rkey, how));
}

INLINE void add(const struct work *work, ucp_request_param_t *how, size_t i)
{
    uint64_t value = i + 1, to = work->key.address + 8 * i;
    how->reply_buffer = &sink.words[i];
    forget(ucp_atomic_op_nbx(work->ep, UCP_ATOMIC_OP_ADD, &value, 1, to, work->key.rkey, how));
}

INLINE void put_span(const struct work *work, const ucp_request_param_t *how, size_t i)
{
    size_t at = i * work->len;
    const char *from = (char *)source.words + at;
    forget(ucp_put_nbx(work->ep, from, work->len, work->key.address + at, work->key.rkey, how));
}

INLINE void get_span(const struct work *work, const ucp_request_param_t *how, size_t i)
{
    size_t at = i * work->len;
    char *into = (char *)sink.words + at;
    forget(ucp_get_nbx(work->ep, into, work->len, work->key.address + at, work->key.rkey, how));
}

/* With no fence between the two, which a fabric with adaptive routing would need. */
INLINE void signal(const struct work *work, __attribute__((unused)) ucp_request_param_t *how, size_t i)
{
    put_word(work, 16 * i, 2 * i + 1);
    put_word(work, 16 * i + 8, 2 * i + 2);
}

/* UCP can gather from many places, but it writes to only one. */
INLINE void piece(const struct work *work, const ucp_request_param_t *how, size_t i)
{
    for (size_t next = PIECES * i; next < PIECES * (i + 1); next++) {
        const struct piece *it = &work->pieces[next];
        forget(ucp_put_nbx(work->ep, it->data, it->len, work->key.address + it->offset, work->key.rkey, how));
    }
}

/* Completes all that is in flight, and holds the network again. */
static void drain(void)
{
    release();
    await(ucp_ep_flush_nbx(peers[0].ep, &PLAIN));
    settle();
}

NAMED void skip_drain(void)
{
    drain();
}

/* Each case's name, effect, words and WQEs for each operation, and parameters. */
#define POSTING_CASES(CASE) \
    CASE(put, WRITE, 1, 1, PLAIN) \
    CASE(get, READ, 1, 1, with_handle(&sink)) \
    CASE(add, ADD, 1, 1, fetching_into(NULL)) \
    CASE(put_span, WRITE, LONG / 8, 1, with_handle(&source)) \
    CASE(get_span, READ, LONG / 8, 1, with_handle(&sink)) \
    CASE(signal, WRITE, 2, 3, PLAIN) \
    CASE(piece, WRITE, PIECES * LONG / 8, PIECES, with_handle(&source))

/* Makes two loops of each operation: a stream, and one that drains the link after each turn. */
#define LOOPS(name, effect, words, wqes, parameters) \
    NAMED void count_stream_##name(struct work work) \
    { \
        ucp_request_param_t how = parameters; \
        for (size_t i = 0; i < work.count; i++) name(&work, &how, i); \
    } \
    NAMED void count_idle_##name(struct work work) \
    { \
        ucp_request_param_t how = parameters; \
        for (size_t i = 0; i < work.count; i++) { \
            name(&work, &how, i); \
            skip_drain(); \
        } \
    }
POSTING_CASES(LOOPS)

static void run_posting(void (*counted)(struct work), size_t count, enum effect effect, size_t words)
{
    struct piece pieces[ROUND];
    for (size_t at = 0; at < KEY_SIZE; at += LONG)
        pieces[at / LONG] = (struct piece){.offset = at, .len = LONG, .data = (char *)source.words + at};
    for (int round = 0; round < 2; round++) {
        prepare(effect, count * words);
        case_begins();
        counted((struct work){count, LONG, peers[0].ep, peers[0].keys[KEYS - 1], pieces});
        drain();
        verify(effect, count * words);
    }
    case_ends(counted == count_stream_piece || counted == count_idle_piece ? count * PIECES : count);
}

/* Counts the case of this name, if it is one of these. */
static void posting(const char *wanted)
{
#define RUN(name, effect, words, wqes, parameters) \
    if (!strcmp(wanted, "stream_" #name)) run_posting(count_stream_##name, ROUND / wqes, effect, words); \
    if (!strcmp(wanted, "idle_" #name)) \
        run_posting(count_idle_##name, ROUND / wqes < IDLE_ROUND ? ROUND / wqes : IDLE_ROUND, effect, words);
    POSTING_CASES(RUN)
}
