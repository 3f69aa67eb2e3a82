// What the programs beside this file share: one RC queue pair over libibverbs.

#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                   \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            fprintf(stderr, "%s:%d: not so: %s (%m)\n", __FILE__, __LINE__, #condition);   \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)

enum {
    // IPv4 and RoCE v2, on rxe and on the models.
    GID_INDEX = 1,
    DEPTH = 256,
    INLINE = 64,
    RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
             IBV_ACCESS_REMOTE_ATOMIC,
};

// What one end tells the other.
struct end {
    union ibv_gid gid;
    uint32_t qpn, psn;
};

// Opens the only device.
static inline struct ibv_pd *open_domain(void) {
    int count = 0;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(count == 1);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    struct ibv_pd *domain = ibv_alloc_pd(context);
    CHECK(domain);
    return domain;
}

static inline struct ibv_mr *new_region(struct ibv_pd *pd, size_t len) {
    struct ibv_mr *mr = ibv_reg_mr(pd, calloc(1, len), len, RIGHTS);
    CHECK(mr);
    return mr;
}

static inline struct ibv_qp *new_qp(struct ibv_pd *pd, struct ibv_srq *srq) {
    struct ibv_qp_init_attr init = {
        .send_cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0),
        .recv_cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0),
        .srq = srq,
        .cap = {DEPTH, srq ? 0 : DEPTH, 2, srq ? 0 : 1, INLINE},
        .qp_type = IBV_QPT_RC,
    };
    CHECK(init.send_cq && init.recv_cq);
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = RIGHTS};
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return qp;
}

static inline struct end end_of(struct ibv_qp *qp) {
    // Close to the wrap, so that any test passes it.
    struct end end = {.qpn = qp->qp_num, .psn = 0xffffe0};
    CHECK(!ibv_query_gid(qp->context, 1, GID_INDEX, &end.gid));
    return end;
}

static inline void connect_qp(struct ibv_qp *qp, struct end peer) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer.qpn,
        .rq_psn = peer.psn,
        .sq_psn = end_of(qp).psn,
        .max_dest_rd_atomic = 4,
        .max_rd_atomic = 4,
        .min_rnr_timer = 12,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {peer.gid, 0, GID_INDEX, 64, 0}},
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

// Yields while it waits, as the device may need this CPU.
static inline struct ibv_wc await(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &wc)) == 0)
        sched_yield();
    CHECK(count == 1);
    return wc;
}

// Posts a signalled request, for `len` bytes at `local` in `mr`.
static inline void post(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_mr *mr, void *local,
                        uint32_t len) {
    struct ibv_sge sge = {(uintptr_t)local, len, mr->lkey};
    struct ibv_send_wr *refused;
    wr.sg_list = &sge;
    wr.num_sge = len > 0;
    wr.send_flags |= IBV_SEND_SIGNALED;
    CHECK(!ibv_post_send(qp, &wr, &refused));
}
