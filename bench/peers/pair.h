/* Two pinned processes, each with a UCP worker and an endpoint to the other. */
#pragma once

#include "bench.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)

enum { SIZE = 1 << 20 };

/* What the two processes tell each other. */
struct board {
    volatile int ready[2];
    char addresses[2][4096], key[1024];
    uint64_t memory;
};

static struct board *board;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static const ucp_request_param_t PLAIN = {0};

__attribute__((always_inline)) static inline void await(ucs_status_ptr_t request)
{
    if (__builtin_expect(request == NULL, 1)) return;
    CHECK(!UCS_PTR_IS_ERR(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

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

static ucp_ep_h connect_to(int rank)
{
    ucp_ep_params_t other = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)board->addresses[rank],
    };
    ucp_ep_h created;
    OK(ucp_ep_create(worker, &other, &created));
    return created;
}

static void connect_both(int rank, uint64_t features)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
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
    if (rank == 1 && features & UCP_FEATURE_RMA) {
        void *memory, *packed;
        OK(ucp_rkey_pack(context, allocate(SIZE, &memory), &packed, &len));
        CHECK(len <= sizeof board->key);
        memcpy(board->key, packed, len);
        board->memory = (uintptr_t)memory;
    }
    __sync_synchronize();
    board->ready[rank] = 1;
    for (double deadline = now() + 30e9; !board->ready[!rank];) CHECK(usleep(100) == 0 && now() < deadline);
    ep = connect_to(!rank);
}

/* Forks the target, which is rank 1 and offers SIZE bytes for RMA, and connects the two.
   Returns as fork does. */
static pid_t start_pair(uint64_t features)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t target = fork();
    CHECK(board != MAP_FAILED && target >= 0);
    pin(target == 0);
    if (target == 0) CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    connect_both(target == 0, features);
    return target;
}
