/* UCX between two processes, as ../src/rma.rs drives Bellpull. UCX_TLS chooses the transport. */
#include "pair.h"

enum { WORDS = 512, WINDOW = 16 };

static ucp_rkey_h key;
static uint64_t remote;
static uint8_t *local;
static uint64_t values[WORDS];
static const ucp_request_param_t QUICK = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
static const ucp_request_param_t STREAMED = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};

static void flush(void)
{
    await(ucp_ep_flush_nbx(ep, &PLAIN));
}

/* A put that cannot end at once joins a window, so that none waits for the one before. */
static void put(uint64_t count)
{
    ucs_status_ptr_t requests[WORDS] = {0};
    for (uint64_t i = 0, started = 0; i < count; i++) {
        uint64_t word = i % WORDS;
        ucs_status_ptr_t request = ucp_put_nbx(ep, &values[word], 8, remote + 8 * word, key, &QUICK);
        if (__builtin_expect(request != NULL, 0)) {
            await(requests[started % WORDS]);
            requests[started++ % WORDS] = request;
        }
    }
    for (int i = 0; i < WORDS; i++) await(requests[i]);
    flush();
}

static void get(uint64_t count)
{
    for (uint64_t i = 0, value; i < count; i++) {
        await(ucp_get_nbx(ep, &value, 8, remote + 8 * (i % WORDS), key, &PLAIN));
        CHECK(value == i % WORDS);
    }
}

static void put_and_flush(uint64_t count)
{
    for (uint64_t i = 0, value; i < count; i++) {
        value = i % WORDS;
        ucs_status_ptr_t request = ucp_put_nbx(ep, &value, 8, remote + 8 * value, key, &QUICK);
        flush();
        await(request);
    }
}

static void add(uint64_t count)
{
    static uint64_t total;
    uint64_t one = 1, previous = 0;
    ucp_request_param_t fetching = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8), .reply_buffer = &previous,
    };
    for (uint64_t i = 0; i < count; i++) {
        await(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, remote + 8 * WORDS, key, &fetching));
        CHECK(previous == total);
        total++;
    }
}

static void move_long(uint64_t count, int putting)
{
    ucs_status_ptr_t requests[WINDOW] = {0};
    for (uint64_t i = 0; i < count; i++) {
        await(requests[i % WINDOW]);
        requests[i % WINDOW] = putting ? ucp_put_nbx(ep, local, SIZE, remote, key, &STREAMED)
                                       : ucp_get_nbx(ep, local + SIZE, SIZE, remote, key, &STREAMED);
    }
    for (int i = 0; i < WINDOW; i++) await(requests[i]);
    flush();
}

static void put_long(uint64_t count) { move_long(count, 1); }
static void get_long(uint64_t count) { move_long(count, 0); }

int main(void)
{
    const char *transports = getenv("UCX_TLS");
    CHECK(transports);
    pid_t target = start_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    /* A target whose memory is mapped has next to nothing to do, and leaves the CPU's core alone. */
    int mapped = strcmp(transports, "tcp") != 0;
    while (target == 0)
        if (!ucp_worker_progress(worker) && mapped) usleep(1000);

    OK(ucp_ep_rkey_unpack(ep, board->key, &key));
    remote = board->memory;
    allocate(2 * SIZE, (void **)&local);
    for (int i = 0; i < WORDS; i++) values[i] = i;
    flush();
    void (*const measure)(const char *, uint64_t, void (*)(uint64_t)) = mapped ? throughput : latency;
    throughput("put", mapped ? 20000000 : 50000, put);
    /* On shared memory UCX 1.22 has the target answer gets, so they are no fair match. */
    if (!mapped) latency("get", 10000, get);
    measure("put_flush", mapped ? 5000000 : 10000, put_and_flush);
    measure("add", mapped ? 5000000 : 10000, add);
    for (int at = 0; at < SIZE; at++) local[at] = at % 251;
    throughput("put_long", mapped ? 2000 : 400, put_long);
    if (mapped) get_long(1);
    else throughput("get_long", 400, get_long);
    CHECK(memcmp(local, local + SIZE, SIZE) == 0);

    fflush(stdout);
    CHECK(kill(target, SIGKILL) == 0 && waitpid(target, NULL, 0) == target);
    _exit(0);
}
