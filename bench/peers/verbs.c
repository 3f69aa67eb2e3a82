/*
 * libibverbs, as ../src/driver.rs drives Bellpull.
 *
 * It is built twice: with ibv_wr_* and ibv_start_poll (EXTENDED), and with ibv_post_send and
 * ibv_poll_cq. The better figure counts. Both ask for a thread domain and a single-threaded queue,
 * with which a provider that has them takes no lock.
 */
#include "bench.h"

#include <infiniband/verbs.h>

enum { DEPTH = 4096, ROUND = 128, QKEY = 1, GRH = 40 };
enum { RIGHTS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
#define MARKER UINT64_MAX

struct lane {
    struct ibv_cq *cq;
    struct ibv_cq_ex *cqx;
    struct ibv_qp *qp;
    struct ibv_qp_ex *qpx;
};

/* libbnxt_re's ibv_wr_* calls write the header of only the last request of a batch. */
static int is_bnxt;
static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_mr *key;
/* The first half is local, and the second remote. */
static volatile uint64_t *words;
static volatile size_t length;

#define INLINED __attribute__((always_inline)) static inline

INLINED void describe(struct ibv_send_wr *wr, struct ibv_sge *sge, int opcode, unsigned flags,
                      uint64_t id, uint64_t remote, uint32_t rkey)
{
    wr->wr_id = id;
    wr->next = NULL;
    wr->sg_list = sge;
    wr->num_sge = 1;
    wr->opcode = opcode;
    wr->send_flags = flags;
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr->wr.atomic.remote_addr = remote;
        wr->wr.atomic.rkey = rkey;
        wr->wr.atomic.compare_add = id;
    } else {
        wr->wr.rdma.remote_addr = remote;
        wr->wr.rdma.rkey = rkey;
    }
}

/* Posts operations `first` to `end`, each with its own doorbell. Operation i moves word i. */
INLINED void post_each(const struct lane *lane, int opcode, unsigned flags, int variable,
                       uint64_t first, uint64_t end)
{
    uint64_t local = (uintptr_t)words, remote = (uintptr_t)(words + DEPTH);
    uint32_t lkey = key->lkey, rkey = key->rkey;
#if EXTENDED
    struct ibv_qp_ex *qp = lane->qpx;
    /* libbnxt_re and librxe need IBV_SEND_INLINE here too. */
    qp->wr_flags = flags | IBV_SEND_SIGNALED;
#else
    struct ibv_qp *qp = lane->qp;
    struct ibv_sge sge = {.lkey = lkey};
    struct ibv_send_wr wr = {0}, *bad;
#endif
    for (uint64_t i = first, value; i < end; i++) {
        value = i;
        uint64_t from = flags & IBV_SEND_INLINE && !variable ? (uintptr_t)&value : local + 8 * i;
        size_t len = variable ? length : 8;
#if EXTENDED
        ibv_wr_start(qp);
        qp->wr_id = i;
        if (opcode == IBV_WR_RDMA_WRITE) ibv_wr_rdma_write(qp, rkey, remote + 8 * i);
        else if (opcode == IBV_WR_RDMA_READ) ibv_wr_rdma_read(qp, rkey, remote + 8 * i);
        else ibv_wr_atomic_fetch_add(qp, rkey, remote + 8 * i, i);
        if (flags & IBV_SEND_INLINE) ibv_wr_set_inline_data(qp, (void *)from, len);
        else ibv_wr_set_sge(qp, lkey, from, len);
        CHECK(ibv_wr_complete(qp) == 0);
#else
        sge.addr = from;
        sge.length = len;
        if (i == first) describe(&wr, &sge, opcode, flags | IBV_SEND_SIGNALED, i, 0, rkey);
        wr.wr_id = i;
        if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            wr.wr.atomic.remote_addr = remote + 8 * i;
            wr.wr.atomic.compare_add = i;
        } else {
            wr.wr.rdma.remote_addr = remote + 8 * i;
        }
        CHECK(ibv_post_send(qp, &wr, &bad) == 0);
#endif
    }
}

COUNTER void count_inline(const struct lane *lane, uint64_t count)
{
    post_each(lane, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, 0, 0, count);
}

COUNTER void count_variable(const struct lane *lane, uint64_t count)
{
    post_each(lane, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, 1, 0, count);
}

COUNTER void count_write(const struct lane *lane, uint64_t count)
{
    post_each(lane, IBV_WR_RDMA_WRITE, 0, 1, 0, count);
}

COUNTER void count_read(const struct lane *lane, uint64_t count)
{
    post_each(lane, IBV_WR_RDMA_READ, 0, 1, 0, count);
}

COUNTER void count_add(const struct lane *lane, uint64_t count)
{
    post_each(lane, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 0, count);
}

COUNTER void count_batch(const struct lane *lane, uint64_t count)
{
    uint64_t remote = (uintptr_t)(words + DEPTH);
    uint32_t rkey = key->rkey;
#if EXTENDED
    struct ibv_qp_ex *qp = lane->qpx;
    for (uint64_t first = 0; first < count && !is_bnxt; first += 16) {
        ibv_wr_start(qp);
        for (uint64_t i = first, value; i < first + 16; i++) {
            qp->wr_id = value = i;
            qp->wr_flags = IBV_SEND_INLINE | (i == first + 15 ? IBV_SEND_SIGNALED : 0);
            ibv_wr_rdma_write(qp, rkey, remote + 8 * i);
            ibv_wr_set_inline_data(qp, &value, 8);
        }
        CHECK(ibv_wr_complete(qp) == 0);
    }
    if (!is_bnxt) return;
#endif
    uint64_t values[16];
    struct ibv_sge sges[16];
    struct ibv_send_wr wrs[16] = {0}, *bad;
    for (int i = 0; i < 16; i++) {
        sges[i] = (struct ibv_sge){.addr = (uintptr_t)&values[i], .length = 8};
        unsigned flags = IBV_SEND_INLINE | (i == 15 ? IBV_SEND_SIGNALED : 0);
        describe(&wrs[i], &sges[i], IBV_WR_RDMA_WRITE, flags, 0, 0, rkey);
        wrs[i].next = i == 15 ? NULL : &wrs[i + 1];
    }
    for (uint64_t first = 0; first < count; first += 16) {
        for (int i = 0; i < 16; i++) {
            // cppcheck-suppress unreadVariable ; the request points to it
            wrs[i].wr_id = values[i] = first + i;
            wrs[i].wr.rdma.remote_addr = remote + 8 * (first + i);
        }
        CHECK(ibv_post_send(lane->qp, wrs, &bad) == 0);
    }
}

COUNTER void count_shared(struct ibv_srq *srq, uint64_t count)
{
    uint64_t local = (uintptr_t)words;
    struct ibv_sge sge = {.length = 8, .lkey = key->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    for (uint64_t i = 0; i < count; i++) {
        sge.addr = local + 8 * i;
        wr.wr_id = i;
        CHECK(ibv_post_srq_recv(srq, &wr, &bad) == 0);
    }
}

COUNTER void count_datagram(const struct lane *lane, struct ibv_ah *ah, uint32_t qpn, uint64_t count)
{
    uint64_t local = (uintptr_t)words;
    uint32_t lkey = key->lkey;
#if EXTENDED
    struct ibv_qp_ex *qp = lane->qpx;
    qp->wr_flags = IBV_SEND_SIGNALED;
    for (uint64_t i = 0; i < count; i++) {
        ibv_wr_start(qp);
        qp->wr_id = i;
        ibv_wr_send(qp);
        ibv_wr_set_ud_addr(qp, ah, qpn, QKEY);
        ibv_wr_set_sge(qp, lkey, local + 8 * i, length);
        CHECK(ibv_wr_complete(qp) == 0);
    }
#else
    struct ibv_qp *qp = lane->qp;
    struct ibv_sge sge = {.lkey = lkey};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {ah, qpn, QKEY},
    };
    for (uint64_t i = 0; i < count; i++) {
        // cppcheck-suppress unreadVariable ; the request points to it
        sge.addr = local + 8 * i;
        // cppcheck-suppress unreadVariable
        sge.length = length;
        wr.wr_id = i;
        CHECK(ibv_post_send(qp, &wr, &bad) == 0);
    }
#endif
}

/* What is read from a completion. Each includes those before it. */
enum fields { ID, LENGTH, SENDER };

/* Takes one completion, if there is one, and adds up its fields. */
INLINED int poll_fields(const struct lane *lane, enum fields fields, uint64_t *sum)
{
#if EXTENDED
    if (lane->cqx) {
        struct ibv_cq_ex *cq = lane->cqx;
        struct ibv_poll_cq_attr attributes = {0};
        if (ibv_start_poll(cq, &attributes)) return 0;
        CHECK(cq->status == IBV_WC_SUCCESS);
        *sum = cq->wr_id;
        if (fields >= LENGTH) *sum += ibv_wc_read_byte_len(cq);
        if (fields >= SENDER) *sum += ibv_wc_read_src_qp(cq);
        ibv_end_poll(cq);
        return 1;
    }
#endif
    struct ibv_wc done;
    if (ibv_poll_cq(lane->cq, 1, &done) != 1) return 0;
    CHECK(done.status == IBV_WC_SUCCESS);
    *sum = done.wr_id;
    if (fields >= LENGTH) *sum += done.byte_len;
    if (fields >= SENDER) *sum += done.src_qp;
    return 1;
}

INLINED int poll_one(const struct lane *lane, uint64_t *id)
{
    return poll_fields(lane, ID, id);
}

INLINED uint64_t poll_all(const struct lane *lane, enum fields fields, uint64_t count)
{
    uint64_t total = 0;
    for (uint64_t i = 0, sum; i < count; i++) {
        CHECK(poll_fields(lane, fields, &sum));
        total += sum;
    }
    return total;
}

COUNTER uint64_t count_poll(struct lane lane, uint64_t count)
{
    return poll_all(&lane, ID, count);
}

COUNTER uint64_t count_received(struct lane lane, uint64_t count)
{
    return poll_all(&lane, LENGTH, count);
}

COUNTER uint64_t count_heard(struct lane lane, uint64_t count)
{
    return poll_all(&lane, SENDER, count);
}

COUNTER void count_empty(struct lane lane, uint64_t count)
{
    for (uint64_t i = 0, id; i < count; i++) CHECK(!poll_one(&lane, &id));
}

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    is_bnxt = !strncmp(ibv_get_device_name(devices[0]), "bnxt", 4);
    ibv_free_device_list(devices);
    CHECK((domain = ibv_alloc_pd(context)));
    CHECK((words = aligned_alloc(4096, 16 * DEPTH)));
    CHECK((key = ibv_reg_mr(domain, (void *)words, 16 * DEPTH, IBV_ACCESS_LOCAL_WRITE | RIGHTS)));

    struct ibv_td *thread = ibv_alloc_td(context, &(struct ibv_td_init_attr){0});
    struct ibv_parent_domain_init_attr parent = {.pd = domain, .td = thread};
    if (thread) CHECK((domain = ibv_alloc_parent_domain(context, &parent)));
}

static struct ibv_ah_attr own_address(void)
{
    struct ibv_gid_entry gids[32];
    ssize_t count = ibv_query_gid_table(context, gids, 32, 0);
    const struct ibv_gid_entry *gid = NULL;
    for (ssize_t i = 0; i < count; i++)
        if (gids[i].gid_type == IBV_GID_TYPE_ROCE_V2 && gids[i].gid.global.subnet_prefix == 0 && !gid)
            gid = &gids[i];
    CHECK(gid);
    return (struct ibv_ah_attr){
        .is_global = 1, .port_num = 1,
        .grh = {.dgid = gid->gid, .sgid_index = gid->gid_index, .hop_limit = 64},
    };
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *other)
{
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = other->qp_num, .min_rnr_timer = 12,
        .max_dest_rd_atomic = 16, .max_rd_atomic = 16, .timeout = 16, .retry_cnt = 6,
        .ah_attr = own_address(),
    };
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                  IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_srq *new_srq(void)
{
    struct ibv_srq *srq = ibv_create_srq(domain, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}});
    CHECK(srq);
    return srq;
}

/* A lane that has no queue pair yet. `fields` are those that a poll may read. */
static struct lane empty_lane(uint64_t fields)
{
    struct ibv_cq_init_attr_ex alone = {
        .cqe = 4 * DEPTH, .wc_flags = fields, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
        .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    };
    struct lane lane = {.cqx = ibv_create_cq_ex(context, &alone)};
    lane.cq = lane.cqx ? ibv_cq_ex_to_cq(lane.cqx) : ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0);
    CHECK(lane.cq);
    return lane;
}

/* The lane, with a new queue pair. `srq` may be null. */
static struct lane with_qp(struct lane lane, enum ibv_qp_type type, struct ibv_srq *srq)
{
    int is_ud = type == IBV_QPT_UD;
    struct ibv_qp_init_attr_ex wanted = {
        .send_cq = lane.cq, .recv_cq = lane.cq, .qp_type = type, .pd = domain,
        .cap = {DEPTH, is_ud ? DEPTH : 1, 1, 1, 64}, .srq = srq,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (EXTENDED ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .send_ops_flags = is_ud ? IBV_QP_EX_WITH_SEND
                                : IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                                      IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    };
    CHECK((lane.qp = ibv_create_qp_ex(context, &wanted)));
    lane.qpx = EXTENDED ? ibv_qp_to_qp_ex(lane.qp) : NULL;
    return lane;
}

/* A new queue pair on the completion queue of `near`, which is connected to that of `far`. */
static struct lane lane_to(struct lane near, struct lane far)
{
    near = with_qp(near, IBV_QPT_RC, NULL);
    connect_to(near.qp, far.qp);
    connect_to(far.qp, near.qp);
    return near;
}

/* A lane that is connected to another queue pair of its completion queue. */
static struct lane new_lane(void)
{
    struct lane far = with_qp(empty_lane(0), IBV_QPT_RC, NULL);
    return lane_to(far, far);
}

/* A UD queue pair with `count` receives. Each takes a GRH and a word, in the remote half. */
static struct lane datagram_lane(int count)
{
    struct lane lane = with_qp(empty_lane(IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_SRC_QP), IBV_QPT_UD, NULL);
    struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    CHECK(!ibv_modify_qp(lane.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    to.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(lane.qp, &to, IBV_QP_STATE));
    to.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(lane.qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN));
    for (int i = 0; i < count; i++) {
        struct ibv_sge sge = {(uintptr_t)(words + DEPTH) + i % ROUND * (GRH + 8), GRH + 8, key->lkey};
        struct ibv_recv_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
        CHECK(ibv_post_recv(lane.qp, &wr, &bad) == 0);
    }
    return lane;
}

static struct ibv_ah *new_ah(void)
{
    struct ibv_ah_attr address = own_address();
    struct ibv_ah *ah = ibv_create_ah(domain, &address);
    CHECK(ah);
    return ah;
}

/* Sends a word. `ah` is null on a connection. */
static void send_word(const struct lane *lane, uint64_t word, struct ibv_ah *ah, uint32_t qpn)
{
    struct ibv_sge sge = {(uintptr_t)&word, 8, 0};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE,
        .wr.ud = {ah, qpn, QKEY},
    };
    CHECK(ibv_post_send(lane->qp, &wr, &bad) == 0);
}

/*
 * Posts a read of the last word, which no loop uses. Two requests never go by BlueFlame, so their
 * doorbell also stands for any that the model has missed.
 */
static void post_marker(const struct lane *lane)
{
    struct ibv_sge sge = {(uintptr_t)(words + DEPTH - 1), 8, key->lkey};
    struct ibv_send_wr wr, *bad;
    describe(&wr, &sge, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, MARKER,
             (uintptr_t)(words + 2 * DEPTH - 1), key->rkey);
    struct ibv_send_wr first = wr;
    first.send_flags = 0;
    first.next = &wr;
    CHECK(ibv_post_send(lane->qp, &first, &bad) == 0);
}

static void await_marker(const struct lane *lane)
{
    double deadline = now() + 30e9;
    for (uint64_t id = 0; id != MARKER;)
        if (!poll_one(lane, &id)) CHECK(usleep(50) == 0 && now() < deadline);
}

static void drain(const struct lane *lane)
{
    post_marker(lane);
    await_marker(lane);
}

static void verify(int at, int count)
{
    for (int i = 0; i < count; i++) CHECK(words[at + i] == (uint64_t)i);
}

static void (*const LOOPS[])(const struct lane *, uint64_t) = {
    count_inline, count_variable, count_batch, count_write, count_read, count_add,
};
enum { LOOP_COUNT = sizeof LOOPS / sizeof *LOOPS };

static void posts(void)
{
    struct lane lanes[LOOP_COUNT];
    for (int i = 0; i < LOOP_COUNT; i++) lanes[i] = new_lane();
    struct ibv_srq *srq = new_srq();
    struct lane sender = datagram_lane(0);
    struct ibv_ah *ah = new_ah();
    mute_doorbells(1);
    count_shared(srq, COUNTED);
    count_datagram(&sender, ah, sender.qp->qp_num, COUNTED);
    for (int i = 0; i < LOOP_COUNT; i++) LOOPS[i](&lanes[i], COUNTED);
}

static void polls(void)
{
    struct lane lane = new_lane(), other = new_lane();
    for (uint64_t i = 0; i < COUNTED; i++) {
        post_each(&lane, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, 0, i, i + 1);
        drain(&other);
    }
    drain(&other);
    mute_doorbells(1);
    CHECK(count_poll(lane, COUNTED) == COUNTED * (COUNTED - 1) / 2);
    count_empty(lane, COUNTED);
}

static void receives(void)
{
    struct ibv_srq *srq = new_srq();
    struct lane server = with_qp(empty_lane(IBV_WC_EX_WITH_BYTE_LEN), IBV_QPT_RC, srq);
    struct lane client = lane_to(empty_lane(0), server), other = new_lane();
    struct lane sender = datagram_lane(0), receiver = datagram_lane(COUNTED);
    struct ibv_ah *ah = new_ah();
    count_shared(srq, COUNTED);
    for (uint64_t i = 0; i < COUNTED; i++) {
        send_word(&client, i, NULL, 0);
        send_word(&sender, i, ah, receiver.qp->qp_num);
        if (i % 32 == 31) drain(&other);
    }
    drain(&client);
    drain(&other);
    mute_doorbells(1);
    uint64_t sum = COUNTED * (COUNTED - 1) / 2 + 8 * COUNTED;
    CHECK(count_received(server, COUNTED) == sum);
    /* libbnxt_re masks the top byte of a sender's number with 0x18, where 0xff is meant. */
    uint64_t heard = count_heard(receiver, COUNTED) - sum - (uint64_t)COUNTED * GRH;
    CHECK(heard % COUNTED == 0 && (uint16_t)(heard / COUNTED) == (uint16_t)sender.qp->qp_num);
}

static void check(void)
{
    struct lane lane = new_lane();
    for (int loop = 0; loop < LOOP_COUNT; loop++) {
        int to = LOOPS[loop] == count_read ? 0 : DEPTH;
        for (int i = 0; i < DEPTH; i++) words[DEPTH - to + i] = i, words[to + i] = 0;
        LOOPS[loop](&lane, ROUND);
        drain(&lane);
        verify(to, ROUND);
    }

    struct ibv_srq *srq = new_srq();
    lane = lane_to(empty_lane(0), with_qp(empty_lane(0), IBV_QPT_RC, srq));
    for (int i = 0; i < ROUND; i++) words[i] = 0;
    count_shared(srq, ROUND);
    for (uint64_t i = 0; i < ROUND; i++) send_word(&lane, i, NULL, 0);
    drain(&lane);
    verify(0, ROUND);

    struct lane sender = datagram_lane(0), receiver = datagram_lane(ROUND);
    count_datagram(&sender, new_ah(), receiver.qp->qp_num, ROUND);
    double deadline = now() + 30e9;
    for (uint64_t i = 0, id; i < ROUND; i++) {
        while (!poll_one(&receiver, &id)) CHECK(usleep(50) == 0 && now() < deadline);
        CHECK(id == i && words[DEPTH + (i * (GRH + 8) + GRH) / 8] == i);
    }
}

static void time_both(void)
{
    enum { ROUNDS = DEPTH / (ROUND + 2) };
    struct lane lane = new_lane(), other = new_lane();
    double samples[ROUNDS];
    pin(0);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        mute_doorbells(1);
        double start = now();
        count_inline(&lane, ROUND);
        double posting = now() - start;
        mute_doorbells(0);
        words[2 * DEPTH - 1] = round;
        post_marker(&lane);
        while (words[DEPTH - 1] != round) CHECK(usleep(100) == 0 && now() < start + 30e9);
        drain(&other);
        start = now();
        count_poll(lane, ROUND);
        samples[round - 1] = (posting + now() - start) / ROUND;
        await_marker(&lane);
    }
    printf("post_poll %f\n", percentile(samples, ROUNDS, 0.5));
    verify(DEPTH, ROUND);
}

static struct lane live_lane;

static void await_completions(int count)
{
    for (uint64_t id; count > 0;) count -= poll_one(&live_lane, &id);
}

static void write_alone(uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) count_inline(&live_lane, 1), await_completions(1);
}

static void stream(uint64_t count)
{
    for (uint64_t i = 0; i < count / ROUND; i++)
        count_batch(&live_lane, ROUND), await_completions(ROUND / 16);
}

static void live(void)
{
    live_lane = new_lane();
    latency("write", 1000, write_alone);
    throughput("stream", 80 * ROUND, stream);
    verify(DEPTH, ROUND);
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    length = sizeof *words;
    open_device();
    const char *mode = arguments[1];
    if (!strcmp(mode, "posts")) posts();
    else if (!strcmp(mode, "polls")) polls();
    else if (!strcmp(mode, "receives")) receives();
    else if (!strcmp(mode, "check")) check();
    else if (!strcmp(mode, "time")) time_both();
    else if (!strcmp(mode, "live")) live();
    else fail(__LINE__, "the mode");
    return 0;
}
