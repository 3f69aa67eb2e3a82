/* UCX's rc_mlx5 transport at its lowest level, as ../src/posting.rs drives Bellpull's engine. */
#include "bench.h"

#include <uct/api/uct.h>

#define OK(call) CHECK((call) == UCS_OK)

COUNTER void count_put(uct_ep_h ep, uint64_t remote, uct_rkey_t key, uint64_t count)
{
    for (uint64_t i = 0, value; i < count; i++) {
        value = i;
        OK(uct_ep_put_short(ep, &value, 8, remote + 8 * i, key));
    }
}

static uct_component_h find_component(void)
{
    uct_component_h *components;
    unsigned count;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        OK(uct_component_query(components[i], &about));
        if (!strcmp(about.name, "ib")) return components[i];
    }
    fail(__LINE__, "UCX has its ib component");
}

static uct_iface_h open_interface(uct_md_h domain, uct_worker_h worker)
{
    uct_iface_params_t parameters = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = "rc_mlx5", .dev_name = "mlx5_0:1"},
    };
    uct_iface_config_t *config;
    uct_iface_h interface;
    OK(uct_md_iface_config_read(domain, "rc_mlx5", NULL, NULL, &config));
    OK(uct_iface_open(domain, worker, &parameters, config, &interface));
    uct_iface_progress_enable(interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    return interface;
}

int main(void)
{
    /* Room for every put, since nothing completes while they are counted. */
    setenv("UCX_RC_MLX5_TX_QUEUE_LEN", "4096", 1);
    setenv("UCX_RC_TX_CQ_LEN", "4096", 1);
    setenv("UCX_IB_MLX5_DEVX", "n", 1);

    uct_component_h component = find_component();
    uct_md_config_t *config;
    uct_md_h domain;
    ucs_async_context_t *async;
    uct_worker_h worker;
    OK(uct_md_config_read(component, NULL, NULL, &config));
    OK(uct_md_open(component, "mlx5_0", config, &domain));
    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    uct_iface_h interface = open_interface(domain, worker);

    static char device[256], addresses[2][256], packed[256];
    uct_ep_params_t parameters = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = interface};
    uct_ep_h ends[2];
    OK(uct_iface_get_device_address(interface, (void *)device));
    for (int i = 0; i < 2; i++) {
        OK(uct_ep_create(&parameters, &ends[i]));
        OK(uct_ep_get_address(ends[i], (void *)addresses[i]));
    }
    for (int i = 0; i < 2; i++) OK(uct_ep_connect_to_ep(ends[i], (void *)device, (void *)addresses[!i]));

    volatile uint64_t *words = calloc(COUNTED, 8);
    uct_mem_h memory;
    uct_rkey_bundle_t key;
    CHECK(words);
    OK(uct_md_mem_reg(domain, (void *)words, 8 * COUNTED, UCT_MD_MEM_ACCESS_RMA, &memory));
    OK(uct_md_mkey_pack(domain, memory, packed));
    OK(uct_rkey_unpack(component, packed, &key));

    int checking = getenv("BENCH_CHECK") != NULL;
    mute_doorbells(!checking);
    count_put(ends[0], (uintptr_t)words, key.rkey, COUNTED);
    if (checking) {
        for (double deadline = now() + 30e9; words[COUNTED - 1] == 0;) CHECK(usleep(100) == 0 && now() < deadline);
        for (uint64_t i = 0; i < COUNTED; i++) CHECK(words[i] == i);
    }
    _exit(0);
}
