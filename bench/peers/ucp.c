/* UCX between two processes, as ../src/rma.rs drives Bellpull. UCX_TLS chooses the transport. */
#include "bench.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)

enum { SIZE = 1 << 20, WORDS = 512, WINDOW = 16 };

/* What the two processes tell each other. */
struct board {
    volatile int ready[2];
    char addresses[2][4096], key[1024];
    uint64_t memory;
};

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_rkey_h key;
static uint64_t remote;
static uint8_t *local;
static uint64_t values[WORDS];
static const ucp_request_param_t PLAIN = {0};
static const ucp_request_param_t QUICK = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
static const ucp_request_param_t STREAMED = {.op_attr_mask = UCP_OP_ATTR_FLAG_MULTI_SEND};

__attribute__((always_inline)) static inline void await(ucs_status_ptr_t request)
{
    if (__builtin_expect(request == NULL, 1)) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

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

/* Memory that UCX allocates, which is what its shared-memory transports can map. */
static ucp_mem_h allocate(size_t size, void **address)
{
    ucp_mem_map_params_t wanted = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = size, .flags = UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t about = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    OK(ucp_mem_map(context, &wanted, &memory));
    OK(ucp_mem_query(memory, &about));
    *address = memset(about.address, 0, size);
    return memory;
}

static void connect_both(struct board *board, int rank)
{
    ucp_params_t wanted = {
        .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
    };
    ucp_worker_params_t alone = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    ucp_address_t *address;
    size_t len;
    OK(ucp_init(&wanted, NULL, &context));
    OK(ucp_worker_create(context, &alone, &worker));
    OK(ucp_worker_get_address(worker, &address, &len));
    CHECK(len <= sizeof board->addresses[rank]);
    memcpy(board->addresses[rank], address, len);
    if (rank == 1) {
        void *memory, *packed;
        OK(ucp_rkey_pack(context, allocate(SIZE, &memory), &packed, &len));
        CHECK(len <= sizeof board->key);
        memcpy(board->key, packed, len);
        board->memory = (uintptr_t)memory;
    }
    __sync_synchronize();
    board->ready[rank] = 1;
    for (double deadline = now() + 30e9; !board->ready[!rank];) CHECK(usleep(100) == 0 && now() < deadline);
    ucp_ep_params_t other = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)board->addresses[!rank],
    };
    OK(ucp_ep_create(worker, &other, &ep));
}

int main(void)
{
    const char *transports = getenv("UCX_TLS");
    struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t target = fork();
    CHECK(transports && board != MAP_FAILED && target >= 0);
    pin(target == 0);
    if (target == 0) CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    connect_both(board, target == 0);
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
