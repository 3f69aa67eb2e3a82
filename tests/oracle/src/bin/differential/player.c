/*
 * The vendor's side of the differential test: makes the libibverbs calls that it is told to.
 *
 * Each order on standard input is a word followed by hexadecimal numbers, and so is each answer.
 * vendor.rs is the other end. Any failure ends the program.
 */

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1, GID_INDEX = 3, READ_DEPTH = 16 };
enum { MOST_BATCHED = 64, MOST_SEGMENTS = 32, MOST_INLINE = 1024 };

static const int ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                          IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

static struct ibv_context *context;
static struct ibv_pd *pd, *parent;
static struct ibv_td *td;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qps[2];
static struct ibv_srq *srq;
static struct ibv_mr *mr, *buffers_mr;
static void *memory, *buffers;

/* The handle is null unless the queue pairs are UD. */
static struct ibv_ah *ah;
static uint32_t qkeys[2];

static void fail(const char *what)
{
    fprintf(stderr, "player: %s: %s\n", what, strerror(errno));
    exit(1);
}

#define MUST(condition) ((condition) ? (void)0 : fail(#condition))
#define SUCCEED(call) ((errno = (call)) == 0 ? (void)0 : fail(#call))

static uint64_t number(void)
{
    uint64_t value = 0;
    MUST(scanf("%" SCNx64, &value) == 1);
    return value;
}

static uint64_t at_most(uint64_t most)
{
    uint64_t value = number();
    MUST(value <= most);
    return value;
}

static bool is_mlx5(void)
{
    return strncmp(context->device->name, "mlx5", 4) == 0;
}

static struct ibv_qp *create_qp(void)
{
    struct ibv_qp_init_attr_ex init = {.send_cq = cq, .recv_cq = cq, .srq = srq};
    init.qp_type = ah ? IBV_QPT_UD : IBV_QPT_RC;
    init.cap.max_send_wr = number();
    init.cap.max_recv_wr = number();
    init.cap.max_send_sge = number();
    init.cap.max_recv_sge = number();
    init.cap.max_inline_data = number();
    if (!is_mlx5())
        return ibv_create_qp(pd, (struct ibv_qp_init_attr *)&init);

    /* The flags only size the ring. Without them each entry has room to bind a memory window. */
    init.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    init.send_ops_flags = ah ? IBV_QP_EX_WITH_SEND : IBV_QP_EX_WITH_RDMA_WRITE;
    init.pd = parent ? parent : pd;
    return ibv_create_qp_ex(context, &init);
}

static void connect_qp(int index, enum ibv_mtu mtu, const uint32_t psns[2])
{
    struct ibv_qp_attr attr = {
        .port_num = PORT,
        .qp_access_flags = ACCESS,
        .ah_attr = {.is_global = 1, .port_num = PORT},
        .path_mtu = mtu,
        .dest_qp_num = qps[!index]->qp_num,
        .rq_psn = psns[!index],
        .sq_psn = psns[index],
        .max_dest_rd_atomic = READ_DEPTH,
        .max_rd_atomic = READ_DEPTH,
        .min_rnr_timer = 12,
        .timeout = 20,
        .retry_cnt = 6,
    };
    attr.ah_attr.grh = (struct ibv_global_route){.sgid_index = GID_INDEX, .hop_limit = 64};
    SUCCEED(ibv_query_gid(context, PORT, GID_INDEX, &attr.ah_attr.grh.dgid));

    attr.qp_state = IBV_QPS_INIT;
    SUCCEED(ibv_modify_qp(qps[index], &attr,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    SUCCEED(ibv_modify_qp(qps[index], &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    SUCCEED(ibv_modify_qp(qps[index], &attr,
                          IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                              IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void start_datagrams(int index, uint32_t psn)
{
    struct ibv_qp_attr attr = {.port_num = PORT, .qkey = qkeys[index], .sq_psn = psn};
    attr.qp_state = IBV_QPS_INIT;
    SUCCEED(ibv_modify_qp(qps[index], &attr,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    SUCCEED(ibv_modify_qp(qps[index], &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    SUCCEED(ibv_modify_qp(qps[index], &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

/* Makes a shared receive queue and memory for buffers, each unless its size is 0. */
static void create_receives(void)
{
    struct ibv_srq_init_attr init = {.attr = {.max_wr = number(), .max_sge = 1}};
    uint64_t iova = number();
    size_t len = number();
    srq = NULL;
    buffers_mr = NULL;
    if (init.attr.max_wr > 0)
        MUST(srq = ibv_create_srq(pd, &init));
    if (len > 0) {
        SUCCEED(posix_memalign(&buffers, sysconf(_SC_PAGESIZE), len));
        MUST(buffers_mr = ibv_reg_mr_iova(pd, buffers, len, iova, IBV_ACCESS_LOCAL_WRITE));
    }
}

/* Makes a handle for the port's own address, if one is wanted. Returns the end of that address. */
static unsigned create_ah(void)
{
    bool is_wanted = number();
    struct ibv_ah_attr attr = {.is_global = 1, .port_num = PORT};
    attr.grh = (struct ibv_global_route){.sgid_index = GID_INDEX, .hop_limit = 64};
    for (int i = 0; i < 2; i++)
        qkeys[i] = number();
    attr.sl = number();
    attr.grh.traffic_class = number();
    attr.grh.flow_label = number();
    ah = NULL;
    if (!is_wanted)
        return 0;
    SUCCEED(ibv_query_gid(context, PORT, GID_INDEX, &attr.grh.dgid));
    MUST(ah = ibv_create_ah(pd, &attr));
    return attr.grh.dgid.raw[14] << 8 | attr.grh.dgid.raw[15];
}

/* Makes two ready queue pairs on one completion queue. Answers with their names. */
static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    MUST(context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    MUST(pd = ibv_alloc_pd(context));

    /* In a thread domain the queue pairs share a BlueFlame register, as Bellpull's do. */
    parent = NULL;
    td = is_mlx5() ? ibv_alloc_td(context, &(struct ibv_td_init_attr){0}) : NULL;
    if (td) {
        struct ibv_parent_domain_init_attr init = {.pd = pd, .td = td};
        MUST(parent = ibv_alloc_parent_domain(context, &init));
    }

    /* The NIC knows the memory by the other side's address, so that both post the same ones. */
    uint64_t iova = number();
    size_t len = number();
    SUCCEED(posix_memalign(&memory, sysconf(_SC_PAGESIZE), len));
    MUST(mr = ibv_reg_mr_iova(pd, memory, len, iova, ACCESS));

    MUST(channel = ibv_create_comp_channel(context));
    MUST(fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0);
    MUST(cq = ibv_create_cq(context, number(), NULL, channel, 0));

    enum ibv_mtu mtu = at_most(IBV_MTU_4096);
    create_receives();
    unsigned host = create_ah();
    uint32_t psns[2];
    for (int i = 0; i < 2; i++) {
        MUST(qps[i] = create_qp());
        psns[i] = number();
    }
    for (int i = 0; i < 2; i++)
        ah ? start_datagrams(i, psns[i]) : connect_qp(i, mtu, psns);
    printf("%x %x %x %x %x", qps[0]->qp_num, qps[1]->qp_num, mr->lkey,
           buffers_mr ? buffers_mr->lkey : 0, host);
}

static void close_device(void)
{
    for (int i = 0; i < 2; i++)
        SUCCEED(ibv_destroy_qp(qps[i]));
    if (ah)
        SUCCEED(ibv_destroy_ah(ah));
    if (srq)
        SUCCEED(ibv_destroy_srq(srq));
    if (buffers_mr) {
        SUCCEED(ibv_dereg_mr(buffers_mr));
        free(buffers);
    }
    SUCCEED(ibv_destroy_cq(cq));
    SUCCEED(ibv_destroy_comp_channel(channel));
    SUCCEED(ibv_dereg_mr(mr));
    if (td) {
        SUCCEED(ibv_dealloc_pd(parent));
        SUCCEED(ibv_dealloc_td(td));
    }
    SUCCEED(ibv_dealloc_pd(pd));
    SUCCEED(ibv_close_device(context));
    free(memory);
}

static int read_segments(struct ibv_sge *segments)
{
    int count = at_most(MOST_SEGMENTS);
    for (int i = 0; i < count; i++) {
        segments[i].addr = number();
        segments[i].length = number();
        segments[i].lkey = number();
    }
    return count;
}

static void post_receive(void)
{
    struct ibv_sge segments[MOST_SEGMENTS];
    struct ibv_recv_wr wr = {.sg_list = segments}, *bad;
    struct ibv_qp *qp = qps[at_most(1)];
    wr.wr_id = number();
    wr.num_sge = read_segments(segments);
    SUCCEED(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad));
}

static void read_request(struct ibv_send_wr *wr, uint8_t *bytes)
{
    wr->wr_id = number();
    wr->opcode = number();
    wr->send_flags = number();
    wr->imm_data = htobe32(number());
    wr->wr.atomic.remote_addr = number();
    if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr->wr.atomic.rkey = number();
        wr->wr.atomic.compare_add = number();
        wr->wr.atomic.swap = number();
    } else {
        wr->wr.rdma.rkey = number();
    }
    if (wr->send_flags & IBV_SEND_INLINE) {
        uint32_t len = at_most(MOST_INLINE);
        for (uint32_t i = 0, byte = number(); i < len; i++, byte += 7)
            bytes[i] = byte;
        wr->sg_list[0] = (struct ibv_sge){.addr = (uintptr_t)bytes, .length = len};
        wr->num_sge = 1;
    } else {
        wr->num_sge = read_segments(wr->sg_list);
    }
}

static void post_send(void)
{
    static struct ibv_sge segments[MOST_BATCHED][MOST_SEGMENTS];
    static uint8_t bytes[MOST_BATCHED][MOST_INLINE];
    static struct ibv_send_wr wrs[MOST_BATCHED];
    struct ibv_send_wr *bad;
    int index = at_most(1), count = at_most(MOST_BATCHED);
    for (int i = 0; i < count; i++) {
        wrs[i] = (struct ibv_send_wr){.next = i + 1 < count ? &wrs[i + 1] : NULL};
        wrs[i].sg_list = &segments[i][0];
        read_request(&wrs[i], bytes[i]);
        if (ah) {
            wrs[i].wr.ud.ah = ah;
            wrs[i].wr.ud.remote_qpn = qps[!index]->qp_num;
            wrs[i].wr.ud.remote_qkey = qkeys[!index];
        }
    }
    SUCCEED(ibv_post_send(qps[index], wrs, &bad));
}

/* Answers whether an event had come since the last time. */
static void arm(void)
{
    struct ibv_cq *source;
    void *unused;
    unsigned events = 0;
    while (ibv_get_cq_event(channel, &source, &unused) == 0)
        events++;
    MUST(errno == EAGAIN);
    ibv_ack_cq_events(cq, events);
    SUCCEED(ibv_req_notify_cq(cq, number()));
    printf("%x", events > 0);
}

/* Answers eight numbers for each completion that there is. */
static void poll_cq(void)
{
    struct ibv_wc wc;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &wc)) > 0)
        printf("%" PRIx64 " %x %x %x %x %x %x %x ", wc.wr_id, wc.qp_num, wc.status, wc.opcode,
               wc.byte_len, wc.wc_flags, be32toh(wc.imm_data), wc.src_qp);
    MUST(count == 0);
}

static void abort_qps(void)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    for (int i = 0; i < 2; i++)
        SUCCEED(ibv_modify_qp(qps[i], &attr, IBV_QP_STATE));
}

static void tell_pid(void)
{
    printf("%x", (unsigned)getpid());
}

static void end_answer(void)
{
    MUST(putchar('\n') != EOF && fflush(stdout) == 0);
}

int main(void)
{
    static const struct {
        const char *word;
        void (*obey)(void);
    } orders[] = {
        {"send", post_send},     {"receive", post_receive}, {"poll", poll_cq},
        {"arm", arm},            {"abort", abort_qps},      {"open", open_device},
        {"close", close_device}, {"pid", tell_pid},         {"answer", end_answer},
    };
    char word[16];
    while (scanf("%15s", word) == 1) {
        size_t i = 0;
        while (strcmp(word, orders[i].word) != 0)
            MUST(++i < sizeof(orders) / sizeof(orders[0]));
        orders[i].obey();
    }
    return 0;
}
