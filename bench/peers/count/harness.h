/* What ../../src/count/harness.rs is to Bellpull's side, and what the cases share. */
#pragma once

#include "../bench.h"

#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)
#define INLINE __attribute__((always_inline)) static inline
/* A function that Callgrind finds by its name, and of which the compiler may assume nothing. */
#define NAMED __attribute__((noipa))

enum { TARGETS = 4, KEYS = 4, MIX_KEYS = 3, MIX_SIZE = 256 << 10 };
enum { ROUND = 96, LONG = 16 << 10, KEY_SIZE = ROUND * LONG };

struct key {
    uint64_t address;
    ucp_rkey_h rkey;
};

struct peer {
    ucp_ep_h ep;
    struct key keys[KEYS];
};

struct memory {
    uint64_t *words;
    ucp_mem_h handle;
};

static ucp_worker_h worker;
static struct peer peers[TARGETS];
/* The source holds the pattern. */
static struct memory source, sink;

static const ucp_request_param_t PLAIN = {0};

static ucp_context_h open_context(uint64_t features, ucp_worker_h *its_worker)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t alone = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    ucp_context_h context;
    OK(ucp_init(&wanted, NULL, &context));
    OK(ucp_worker_create(context, &alone, its_worker));
    return context;
}

/* The standard input is a socket to `cargo xtask`, which stops and continues the target's NIC. */
static void ask(char request)
{
    CHECK(write(0, &request, 1) == 1 && read(0, &request, 1) == 1);
}

/* Lets the NICs finish all that has been posted, and then holds the target's NIC still. */
static void settle(void)
{
    ask('s');
}

/* The same, for a counted function to call. */
NAMED void skip_settle(void)
{
    settle();
}

/* Lets the network run freely, for calls that wait and are not counted. */
static void release(void)
{
    ask('r');
}

/* Callgrind forgets what it has counted so far, which was a warm-up. */
NAMED void case_begins(void)
{
}

/* Callgrind writes out what it has counted, which stands for this many operations. */
NAMED void case_ends(size_t operations)
{
    printf("operations %zu\n", operations);
}

/* Waits for a request, outside the counted functions. */
static void await(ucs_status_ptr_t request)
{
    if (request == NULL) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(worker)) sched_yield();
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

/* Lets a request end by itself. */
INLINE void forget(ucs_status_ptr_t request)
{
    if (request == NULL) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucp_request_free(request);
}

/* Polls for a request once the network has settled. UCP takes one CQE in each call, so the network
   is waited for again only after a call that has found nothing. */
INLINE void poll_for(ucs_status_ptr_t request)
{
    if (request == NULL) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    do {
        if (!ucp_worker_progress(worker)) skip_settle();
    } while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS);
    OK(status);
    ucp_request_free(request);
}

/* The parameters of a transfer to or from registered memory. */
INLINE ucp_request_param_t with_handle(const struct memory *memory)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = memory->handle};
}

/* The parameters of an atomic that fetches a word. */
INLINE ucp_request_param_t fetching_into(uint64_t *word)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8), .reply_buffer = word,
    };
}

/* What some operations do to the first words of the last key of the first target. */
enum effect { WRITE, READ, ADD };

/* Prepares the words that some operations will touch, and then holds the network. */
static void prepare(enum effect effect, size_t words)
{
    const struct key *key = &peers[0].keys[KEYS - 1];
    const struct memory *contents = effect == WRITE ? &sink : &source;
    memset(sink.words, 0, 8 * words);
    await(ucp_put_nbx(peers[0].ep, contents->words, 8 * words, key->address, key->rkey, &PLAIN));
    await(ucp_ep_flush_nbx(peers[0].ep, &PLAIN));
    settle();
}

/* Checks those words, and the sink, once the operations are complete. */
static void verify(enum effect effect, size_t words)
{
    const struct key *key = &peers[0].keys[KEYS - 1];
    release();
    if (effect != WRITE) CHECK(memcmp(sink.words, source.words, 8 * words) == 0);
    if (effect == READ) return;
    await(ucp_get_nbx(peers[0].ep, sink.words, 8 * words, key->address, key->rkey, &PLAIN));
    if (effect == WRITE) CHECK(memcmp(sink.words, source.words, 8 * words) == 0);
    for (size_t i = 0; effect == ADD && i < words; i++) CHECK(sink.words[i] == 2 * (i + 1));
}
