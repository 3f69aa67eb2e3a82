// What a program may do to an emulated device, which a real one would survive.
//
// Usage: hazards NAME. It prints "survived" if all went as on Linux.

#include <pthread.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { PAGE = 4096, THREADS = 4, DOORBELLS = 200 };

static struct ibv_pd *pd;

static struct ibv_qp *loop(struct ibv_srq *srq) {
    struct ibv_qp *qp = new_qp(pd, srq);
    connect_qp(qp, end_of(qp));
    return qp;
}

static enum ibv_wc_status transfer(struct ibv_qp *qp, enum ibv_wr_opcode opcode,
                                   struct ibv_mr *local, struct ibv_mr *remote) {
    struct ibv_send_wr wr = {.opcode = opcode, .wr.rdma = {(uintptr_t)remote->addr, remote->rkey}};
    post(qp, wr, local, local->addr, 8);
    return await(qp->send_cq).status;
}

// Each request waits for the last, so no doorbell can make up for one that was lost.
static void count_to(uint64_t last) {
    struct ibv_qp *qp = loop(NULL);
    struct ibv_mr *previous = new_region(pd, 8), *counter = new_region(pd, 8);
    struct ibv_send_wr wr = {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD};
    wr.wr.atomic = (typeof(wr.wr.atomic)){(uintptr_t)counter->addr, 1, 0, counter->rkey};
    for (uint64_t expected = 0; expected < last; expected++) {
        post(qp, wr, previous, previous->addr, 8);
        CHECK(await(qp->send_cq).status == IBV_WC_SUCCESS);
        CHECK(*(uint64_t *)previous->addr == expected);
    }
}

static char *pages(int count, int rights) {
    char *start = mmap(NULL, count * PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void bad_addresses(void) {
    char *read_only = pages(1, PROT_READ), *holed = pages(3, PROT_READ | PROT_WRITE);
    CHECK(!munmap(holed + PAGE, PAGE));
    CHECK(!ibv_reg_mr(pd, holed, 3 * PAGE, 0) && errno == EFAULT);
    CHECK(!ibv_reg_mr(pd, read_only, PAGE, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
    CHECK(ibv_reg_mr(pd, read_only, PAGE, 0) && ibv_reg_mr(pd, holed, PAGE, RIGHTS));
    void *messages[] = {NULL, holed + PAGE, holed + PAGE - 8, (void *)-8};
    for (size_t index = 0; index < sizeof messages / sizeof *messages; index++)
        CHECK(ioctl(pd->context->cmd_fd, RDMA_VERBS_IOCTL, messages[index]) && errno == EFAULT);
}

static void unmapping(void) {
    struct ibv_mr *kept = new_region(pd, 8);
    struct ibv_mr *gone = ibv_reg_mr(pd, pages(1, PROT_READ | PROT_WRITE), PAGE, RIGHTS);
    struct ibv_qp *first = loop(NULL), *second = loop(NULL);
    CHECK(gone && !munmap(gone->addr, PAGE));
    CHECK(transfer(first, IBV_WR_RDMA_WRITE, kept, gone) == IBV_WC_SUCCESS);
    // A NIC would still have the page to read.
    CHECK(transfer(first, IBV_WR_RDMA_READ, kept, gone) != IBV_WC_SUCCESS);
    CHECK(transfer(second, IBV_WR_RDMA_WRITE, gone, kept) == IBV_WC_LOC_PROT_ERR);
    CHECK(!ibv_dereg_mr(gone));
}

static void *ring_deafly(void *start) {
    sigset_t all;
    sigfillset(&all);
    CHECK(!pthread_sigmask(SIG_BLOCK, &all, NULL));
    pthread_barrier_wait(start);
    count_to(DOORBELLS);
    return NULL;
}

static void threads(void) {
    pthread_t ids[THREADS];
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, THREADS);
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_create(&ids[index], NULL, ring_deafly, &start));
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_join(ids[index], NULL));
}

static sigjmp_buf recovery;
static void *volatile faulted_at;

static void recover(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    faulted_at = info->si_addr;
    siglongjmp(recovery, 1);
}

static int status_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static void handlers(void) {
    volatile char *forbidden = pages(1, PROT_NONE);
    struct sigaction ours = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, before;
    count_to(1);
    CHECK(!sigaction(SIGSEGV, &ours, &before) && before.sa_handler == SIG_DFL);
    if (!sigsetjmp(recovery, 1)) {
        count_to(3);
        forbidden[5] = 1;
    }
    CHECK(faulted_at == forbidden + 5);

    CHECK(signal(SIGSEGV, SIG_DFL) != SIG_DFL && !setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    pid_t child = fork();
    if (child == 0)
        _exit(*forbidden);
    CHECK(WTERMSIG(status_of(child)) == SIGSEGV);
}

static void forking(void) {
    count_to(1);
    pid_t child = fork();
    if (child == 0) {
        CHECK(!ibv_alloc_pd(pd->context) && errno == EIO);
        pd = open_domain();
        count_to(3);
        _exit(0);
    }
    CHECK(status_of(child) == 0);
}

// Two queue pairs take turns at one list, for several laps, and it warns when it runs low.
static void shared_receives(void) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {3, 1, 0}});
    CHECK(srq);
    struct ibv_qp *qps[] = {loop(srq), loop(srq)};
    struct ibv_mr *from = new_region(pd, 8), *to = new_region(pd, 3 * 8);
    uint64_t *source = from->addr, *slots = to->addr;
    for (int lap = 0; lap < 4; lap++) {
        for (int slot = 0; slot < 3; slot++) {
            struct ibv_sge sge = {(uintptr_t)&slots[slot], 8, to->lkey};
            struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *refused;
            CHECK(!ibv_post_srq_recv(srq, &wr, &refused));
        }
        struct ibv_srq_attr attr = {.srq_limit = 2};
        CHECK(!ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
        for (uint64_t slot = 0; slot < 3; slot++) {
            struct ibv_qp *qp = qps[++*source % 2];
            CHECK(transfer(qp, IBV_WR_SEND, from, to) == IBV_WC_SUCCESS);
            struct ibv_wc wc = await(qp->recv_cq);
            CHECK(!wc.status && wc.wr_id == slot && wc.qp_num == qp->qp_num);
            CHECK(slots[slot] == *source);
            CHECK(!ibv_query_srq(srq, &attr) && attr.srq_limit == (slot == 0 ? 2 : 0));
        }
        struct ibv_async_event event;
        CHECK(!ibv_get_async_event(pd->context, &event));
        CHECK(event.event_type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element.srq == srq);
        ibv_ack_async_event(&event);
    }
    CHECK(ibv_destroy_srq(srq) == EBUSY);
    CHECK(!ibv_destroy_qp(qps[0]) && !ibv_destroy_qp(qps[1]) && !ibv_destroy_srq(srq));
}

// A bug for a checker to find, once the device has shown that it works under that checker.
static void overflow(void) {
    count_to(3);
    fputs("counted\n", stderr);
    volatile char *volatile block = malloc(8);
    block[8] = 1;
}

// Grows and shrinks a completion queue that has entries in it, at many places in its ring.
static void resizing(void) {
    struct ibv_qp *qp = loop(NULL);
    struct ibv_mr *from = new_region(pd, 8), *to = new_region(pd, 8);
    struct ibv_send_wr wr = {.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {(uintptr_t)to->addr, to->rkey}};
    struct ibv_qp *witness = loop(NULL);
    uint64_t polled = 0;
    for (int round = 0; round < 12; round++) {
        int size = round % 3 == 2 ? 1000 : 15 << round % 3;
        for (int count = 0; count < 7; count++, wr.wr_id++)
            post(qp, wr, from, from->addr, 8);
        // This takes as long as those, so most of them have their entries by now.
        CHECK(transfer(witness, IBV_WR_RDMA_READ, from, to) == IBV_WC_SUCCESS);
        CHECK(!ibv_resize_cq(qp->send_cq, size) && qp->send_cq->cqe >= size);
        for (int count = 0; count < 5; count++, wr.wr_id++)
            post(qp, wr, from, from->addr, 8);
        while (polled < wr.wr_id) {
            struct ibv_wc wc = await(qp->send_cq);
            CHECK(!wc.status && wc.wr_id == polled++);
        }
    }
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } hazards[] = {
        {"bad-addresses", bad_addresses}, {"unmapping", unmapping}, {"threads", threads},
        {"handlers", handlers},           {"forking", forking},     {"srq", shared_receives},
        {"overflow", overflow},           {"resize", resizing},
    };
    for (size_t index = 0; index < sizeof hazards / sizeof *hazards; index++) {
        if (count == 2 && !strcmp(arguments[1], hazards[index].name)) {
            pd = open_domain();
            hazards[index].run();
            count_to(3);
            return puts("survived") < 0;
        }
    }
    return 2;
}
