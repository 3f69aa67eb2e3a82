/* UCP's instruction counts, with the loops of ../../src/count. Both ends run under `bellpull emulate`. */
#include "completion.h"
#include "messages.h"
#include "mix.h"

#include <dlfcn.h>
#include <uct/api/uct.h>

/* What a target tells the origin, through a file. */
struct card {
    char address[4096], keys[KEYS][256];
    uint64_t memory[KEYS];
};

enum { TRANSFERS = UCP_FEATURE_RMA | UCP_FEATURE_AMO64 };

static const char *const SETTINGS[][2] = {
    /* The model has no UD, so TCP carries the handshake. It has no DEVX and no indirect keys. */
    {"UCX_TLS", "\\rc_mlx5,tcp"},
    {"UCX_NET_DEVICES", "mlx5_0:1,lo"},
    {"UCX_IB_MLX5_DEVX", "n"},
    {"UCX_IB_INDIRECT_ATOMIC", "n"},
    /* By default UCP copies even 16 KiB here. This threshold gives it the lowest count for the mix. */
    {"UCX_ZCOPY_THRESH", "1024"},
    /* Room for a whole round, so that nothing waits. */
    {"UCX_RC_MLX5_TX_QUEUE_LEN", "1024"},
    {"UCX_RC_TX_NUM_GET_BYTES", "inf"},
};

/* UCP uses a NIC's atomics only if the NIC also has the masked ones, which the model lacks. This
   stands in front of UCT's function and claims them. The cases use only add and compare-and-swap. */
ucs_status_t uct_iface_query(uct_iface_h interface, uct_iface_attr_t *about)
{
    __typeof__(uct_iface_query) *query = dlsym(RTLD_NEXT, "uct_iface_query");
    ucs_status_t status = query(interface, about);
    if (status == UCS_OK && about->cap.flags & UCT_IFACE_FLAG_ATOMIC_DEVICE)
        about->cap.atomic64.op_flags = about->cap.atomic64.fop_flags = UCS_MASK(UCT_ATOMIC_OP_LAST);
    return status;
}

/* Registered memory in which the first word is 1, the second 2, and so on. */
static struct memory allocate(ucp_context_h context, size_t size)
{
    struct memory memory = {.words = aligned_alloc(4096, size)};
    ucp_mem_map_params_t wanted = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = memory.words, .length = size,
    };
    CHECK(memory.words);
    for (size_t i = 0; i < size / 8; i++) memory.words[i] = i + 1;
    OK(ucp_mem_map(context, &wanted, &memory.handle));
    return memory;
}

/* Serves until the process is ended. */
__attribute__((noreturn)) static void serve(void)
{
    static struct card cards[TARGETS];
    ucp_worker_h workers[TARGETS];
    for (int target = 0; target < TARGETS; target++) {
        struct card *card = &cards[target];
        ucp_context_h context = open_context(TRANSFERS, &workers[target]);
        ucp_address_t *address;
        size_t len;
        OK(ucp_worker_get_address(workers[target], &address, &len));
        CHECK(len <= sizeof card->address);
        memcpy(card->address, address, len);
        for (int key = 0; key < KEYS; key++) {
            struct memory memory = allocate(context, key < MIX_KEYS ? MIX_SIZE : KEY_SIZE);
            void *packed;
            OK(ucp_rkey_pack(context, memory.handle, &packed, &len));
            CHECK(len <= sizeof card->keys[key]);
            memcpy(card->keys[key], packed, len);
            card->memory[key] = (uintptr_t)memory.words;
        }
    }
    FILE *file = fopen("targets", "w");
    CHECK(file && fwrite(cards, sizeof cards, 1, file) == 1 && fclose(file) == 0);
    puts("ready");
    for (;; usleep(1000))
        for (int target = 0; target < TARGETS; target++) ucp_worker_progress(workers[target]);
}

static void connect_to_targets(void)
{
    static struct card cards[TARGETS];
    FILE *file = fopen("targets", "r");
    CHECK(file && fread(cards, sizeof cards, 1, file) == 1 && fclose(file) == 0);
    ucp_context_h context = open_context(TRANSFERS, &worker);
    source = allocate(context, KEY_SIZE);
    sink = allocate(context, KEY_SIZE);
    for (int target = 0; target < TARGETS; target++) {
        struct peer *peer = &peers[target];
        ucp_ep_params_t other = {
            .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)cards[target].address,
        };
        OK(ucp_ep_create(worker, &other, &peer->ep));
        await(ucp_ep_flush_nbx(peer->ep, &PLAIN));
        for (int key = 0; key < KEYS; key++) {
            peer->keys[key].address = cards[target].memory[key];
            OK(ucp_ep_rkey_unpack(peer->ep, cards[target].keys[key], &peer->keys[key].rkey));
        }
    }
}

/* The arguments are the role, the directory in which the two ends meet, the NICs and the cases. */
int main(int count, char **arguments)
{
    CHECK(count >= 4 && chdir(arguments[2]) == 0 && !strcmp(arguments[3], "1"));
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; i < sizeof SETTINGS / sizeof *SETTINGS; i++) setenv(SETTINGS[i][0], SETTINGS[i][1], 1);
    if (!strcmp(arguments[1], "target")) serve();

    connect_to_targets();
    for (int i = 4; i < count; i++) {
        posting(arguments[i]);
        completion(arguments[i]);
        messages(arguments[i]);
        if (!strcmp(arguments[i], "mix")) mix();
    }
    _exit(0);
}
