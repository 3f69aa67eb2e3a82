/* RPC by UCX's active messages, as ../src/rpc has it on Bellpull. UCX_TLS chooses the transport.
 *
 * With no argument it times calls alone. With 1 or 2, it times them beside a stream of long puts,
 * on that many endpoints in all. */
#include "pair.h"

enum { WINDOW = 64, BATCH = 256, PUTS = 4, WORDS = 4 };
/* The ids of the active messages. */
enum { REQUEST, ANSWER, LAST };
/* How long a case is timed, in nanoseconds. */
static const double SPAN = 60e6, BULK_SPAN = 300e6;

static const uint64_t FACTORS[WORDS] = {1, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB};

#define INLINE __attribute__((always_inline)) static inline
#define UNUSED __attribute__((unused))

static uint64_t called, answered;
static int is_over;

/* A request has a mask of 0, and its answer one of all ones. */
INLINE void fill(uint64_t *message, uint64_t number, uint64_t mask)
{
    for (int i = 0; i < WORDS; i++) message[i] = (number * FACTORS[i]) ^ mask;
}

INLINE void check_message(const void *data, size_t len, uint64_t number, uint64_t mask)
{
    uint64_t expected[WORDS];
    fill(expected, number, mask);
    CHECK(len == sizeof expected && memcmp(data, expected, sizeof expected) == 0);
}

/* It never waits. A send that UCX has queued keeps its place in the outbox until it has left, which is
   before the call that is a window later can be made. */
INLINE void send_message(unsigned id, uint64_t number, uint64_t mask)
{
    static uint64_t outbox[WINDOW][WORDS] __attribute__((aligned(64)));
    uint64_t *message = outbox[number % WINDOW];
    fill(message, number, mask);
    ucs_status_ptr_t request = ucp_am_send_nbx(ep, id, NULL, 0, message, sizeof outbox[0], &PLAIN);
    if (__builtin_expect(request != NULL, 0)) {
        CHECK(!UCS_PTR_IS_ERR(request));
        ucp_request_free(request);
    }
}

#define HANDLER(name) \
    static ucs_status_t name(UNUSED void *argument, UNUSED const void *header, UNUSED size_t header_len, \
                             UNUSED void *data, UNUSED size_t len, UNUSED const ucp_am_recv_param_t *about)

/* It answers from the handler. It has one client, and so spares UCX the naming of the sender. */
HANDLER(on_request)
{
    check_message(data, len, answered, 0);
    send_message(ANSWER, answered++, UINT64_MAX);
    return UCS_OK;
}

HANDLER(on_answer)
{
    check_message(data, len, answered++, UINT64_MAX);
    return UCS_OK;
}

HANDLER(on_last)
{
    is_over = 1;
    return UCS_OK;
}

static void handle(unsigned id, ucp_am_recv_callback_t callback)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = id, .cb = callback,
    };
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
}

static void serve(int has_bulk)
{
    handle(REQUEST, on_request);
    handle(LAST, on_last);
    while (!is_over) ucp_worker_progress(worker);
    const uint8_t *memory = (const uint8_t *)(uintptr_t)board->memory;
    for (int at = 0; has_bulk && at < SIZE; at++) CHECK(memory[at] == at % 251);
}

/* Takes at least `count` answers, and fills the window with calls before each poll. */
static void run(uint64_t window, uint64_t count)
{
    for (uint64_t end = answered + count; answered < end; ucp_worker_progress(worker))
        while (called < answered + window) send_message(REQUEST, called++, 0);
}

/* The mean time of a call. */
static double run_for(uint64_t window, double span)
{
    double start = now();
    uint64_t before = answered;
    while (now() - start < span) run(window, BATCH);
    return (now() - start) / (double)(answered - before);
}

static void mean(const char *name, uint64_t window)
{
    run_for(window, SPAN / 4);
    printf("%s %f\n", name, run_for(window, SPAN));
}

/* The long puts. Put n has place n % PUTS. */
static struct {
    ucp_ep_h ep;
    ucp_rkey_h key;
    uint8_t *source;
    ucp_request_param_t how;
    ucs_status_ptr_t in_flight[PUTS];
    uint64_t started, completed;
} stream;

/* Starts a put for each that has ended. It never waits. */
static void refill(void)
{
    for (; stream.completed < stream.started; stream.completed++) {
        ucs_status_ptr_t put = stream.in_flight[stream.completed % PUTS];
        if (put && ucp_request_check_status(put) == UCS_INPROGRESS) break;
        await(put);
    }
    while (stream.started < stream.completed + PUTS) {
        ucs_status_ptr_t put = ucp_put_nbx(stream.ep, stream.source, SIZE, board->memory, stream.key, &stream.how);
        CHECK(!UCS_PTR_IS_ERR(put));
        stream.in_flight[stream.started++ % PUTS] = put;
    }
}

/* Times each call, and returns how many it made. */
static size_t call_beside_puts(double span, double *times, size_t most)
{
    size_t count = 0;
    for (double start = now(); now() - start < span; count++) {
        CHECK(count < most);
        refill();
        double sent = now();
        send_message(REQUEST, called++, 0);
        for (ucp_worker_progress(worker); answered < called; ucp_worker_progress(worker)) refill();
        times[count] = now() - sent;
    }
    return count;
}

static void bulk(int endpoints)
{
    static double times[1 << 20];
    const size_t most = sizeof times / sizeof *times;
    stream.ep = endpoints == 1 ? ep : connect_to(1);
    OK(ucp_ep_rkey_unpack(stream.ep, board->key, &stream.key));
    stream.how.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND | UCP_OP_ATTR_FIELD_MEMH;
    stream.how.memh = allocate(SIZE, (void **)&stream.source);
    for (int at = 0; at < SIZE; at++) stream.source[at] = at % 251;
    await(ucp_ep_flush_nbx(stream.ep, &PLAIN));

    call_beside_puts(BULK_SPAN / 10, times, most);
    double start = now();
    uint64_t before = stream.completed;
    size_t count = call_beside_puts(BULK_SPAN, times, most);
    CHECK(stream.completed > before);
    printf("put %f\n", (now() - start) / (double)(stream.completed - before));
    printf("median %f\n", percentile(times, count, 0.5));
    printf("p99 %f\n", percentile(times, count, 0.99));
    await(ucp_ep_flush_nbx(stream.ep, &PLAIN));
}

/* Has the server make its last checks. It has no answer but its exit status. */
static void finish(pid_t server)
{
    int status;
    fflush(stdout);
    await(ucp_am_send_nbx(ep, LAST, NULL, 0, NULL, 0, &PLAIN));
    CHECK(waitpid(server, &status, 0) == server && status == 0);
}

/* A server that fails a check must not leave its client polling. */
static void on_child(UNUSED int number, siginfo_t *child, UNUSED void *interrupted)
{
    if (child->si_status != 0) _exit(1);
}

int main(int argc, char **argv)
{
    int endpoints = argc > 1 ? atoi(argv[1]) : 0;
    struct sigaction watch = {.sa_sigaction = on_child, .sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART};
    CHECK(sigaction(SIGCHLD, &watch, NULL) == 0);
    pid_t server = start_pair(UCP_FEATURE_AM | (endpoints ? UCP_FEATURE_RMA : 0));
    if (server == 0) {
        serve(endpoints > 0);
        _exit(0);
    }
    handle(ANSWER, on_answer);
    run(1, BATCH);
    if (endpoints) {
        bulk(endpoints);
    } else {
        mean("alone", 1);
        mean("window", WINDOW);
        run(0, called - answered);
    }
    finish(server);
    _exit(0);
}
