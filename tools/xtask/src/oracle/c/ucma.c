// What rdma_cm does, down to its errnos. The same program runs on Linux's own, over rxe, so each
// check here is a fact about Linux that a model is then held to.
//
// Usage: ucma ADDRESS, an IPv4 address of the device. It is both ends of each connection, and prints
// "as on Linux" if all is so.

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include "rig.h"

#define FAILS(call, expected) CHECK((call) == -1 && errno == (expected))

enum { NOBODY_LISTENS = 8, CONSUMER_DEFINED = 28, SIDR_UNSUPPORTED = 1, SIDR_REJECT = 2 };

static struct in_addr host;
static struct rdma_event_channel *clients, *servers;

static struct sockaddr *at(struct in_addr ip, uint16_t port) {
    static struct sockaddr_in address;
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = ip, .sin_port = port};
    return (struct sockaddr *)&address;
}

static int is_readable(struct rdma_event_channel *channel, int milliseconds) {
    return poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, milliseconds) == 1;
}

// The next event, which must be of this kind. Its private data lasts until the next call.
static struct rdma_cm_event next(struct rdma_event_channel *channel, enum rdma_cm_event_type kind) {
    static char data[256];
    struct rdma_cm_event *event, copy;
    CHECK(!rdma_get_cm_event(channel, &event));
    if (event->event != kind)
        fprintf(stderr, "%s, status %d\n", rdma_event_str(event->event), event->status);
    CHECK(event->event == kind);
    copy = *event;
    if (copy.param.conn.private_data_len)
        memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
    copy.param.conn.private_data = data;
    CHECK(!rdma_ack_cm_event(event));
    return copy;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;
    CHECK(!rdma_create_id(channel, &id, NULL, space));
    return id;
}

static struct rdma_cm_id *new_listener(enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(servers, space);
    CHECK(!rdma_bind_addr(id, at(host, 0)) && rdma_get_src_port(id) && !rdma_listen(id, 1));
    return id;
}

static struct rdma_cm_id *new_client(enum rdma_port_space space, uint16_t port) {
    struct rdma_cm_id *id = new_id(clients, space);
    CHECK(!rdma_resolve_addr(id, NULL, at(host, port), 5000));
    CHECK(next(clients, RDMA_CM_EVENT_ADDR_RESOLVED).id == id && id->verbs && id->port_num == 1);
    CHECK(!rdma_resolve_route(id, 5000));
    CHECK(next(clients, RDMA_CM_EVENT_ROUTE_RESOLVED).id == id && id->route.num_paths == 1);
    return id;
}

static void add_qp(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr init = {.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type};
    CHECK(!rdma_create_qp(id, NULL, &init));
}

static void destroy(struct rdma_cm_id *id) {
    if (id->qp)
        rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
}

static struct rdma_conn_param saying(const char *text) {
    return (struct rdma_conn_param){.private_data = text, .private_data_len = strlen(text)};
}

static void malformed_commands(void) {
    struct {
        uint32_t command;
        // cppcheck-suppress unusedStructMember ; the kernel reads it
        uint16_t in, out;
        uint64_t words[3];
    } message = {.command = 99, .in = 24, .out = 4, .words = {1, 0, RDMA_PS_TCP}};
    FAILS(write(clients->fd, &message, 7), EINVAL);
    FAILS(write(clients->fd, &message, sizeof message), EINVAL);
    message.command = 13; // GET_OPTION
    FAILS(write(clients->fd, &message, sizeof message), ENOSYS);
    message.command = 0; // CREATE_ID, with its response at address 0
    FAILS(write(clients->fd, &message, sizeof message - 1), EINVAL);
    FAILS(write(clients->fd, &message, sizeof message), EFAULT);
    message.out = 3;
    FAILS(write(clients->fd, &message, sizeof message), ENOSPC);
    message.command = 10, message.words[0] = 1 << 30; // DISCONNECT
    FAILS(write(clients->fd, &message, sizeof message), ENOENT);
    const void *volatile nowhere = (void *)8;
    FAILS(write(clients->fd, nowhere, sizeof message), EFAULT);
}

static void binding(void) {
    struct in_addr any = {INADDR_ANY}, elsewhere = {inet_addr("198.51.100.99")};
    struct rdma_cm_id *owner = new_listener(RDMA_PS_TCP), *rival = new_id(servers, RDMA_PS_TCP);
    uint16_t port = rdma_get_src_port(owner);
    FAILS(rdma_bind_addr(rival, at(host, port)), EADDRINUSE);
    FAILS(rdma_bind_addr(rival, at(any, port)), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(rival, at(elsewhere, 0)), ENODEV);
    FAILS(rdma_bind_addr(owner, at(host, 0)), EINVAL);
    FAILS(rdma_listen(owner, 1), EINVAL);
    FAILS(rdma_resolve_addr(owner, NULL, at(host, port), 5000), EINVAL);
    destroy(owner);
    CHECK(!rdma_bind_addr(rival, at(any, port)) && !rival->verbs);
    FAILS(rdma_disconnect(rival), EINVAL);
    destroy(rival);

    // IDs that say so share a port, and then neither can listen.
    struct rdma_cm_id *sharers[2];
    for (int index = 0, on = 1; index < 2; index++) {
        sharers[index] = new_id(servers, RDMA_PS_TCP);
        FAILS(rdma_set_option(sharers[index], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, 1), EINVAL);
        CHECK(!rdma_set_option(sharers[index], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, 4));
        CHECK(!rdma_bind_addr(sharers[index], at(host, port)));
    }
    FAILS(rdma_listen(sharers[0], 1), EADDRINUSE);
    destroy(sharers[1]);
    CHECK(!rdma_listen(sharers[0], 1));
    destroy(sharers[0]);
}

static void *wait_for_ever(void *channel) {
    struct rdma_cm_event *event;
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void ignore(int signal) { (void)signal; }

static void channels(void) {
    struct rdma_event_channel *other = rdma_create_event_channel();
    struct rdma_cm_event *event;
    CHECK(other && !fcntl(other->fd, F_SETFL, O_NONBLOCK) && !is_readable(other, 0));
    FAILS(rdma_get_cm_event(other, &event), EAGAIN);

    // An event moves with its ID, and so does the readiness.
    struct rdma_cm_id *id = new_id(clients, RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(id, NULL, at(host, htons(1)), 5000) && is_readable(clients, -1));
    CHECK(!rdma_migrate_id(id, other) && !is_readable(clients, 0) && is_readable(other, 0));
    CHECK(next(other, RDMA_CM_EVENT_ADDR_RESOLVED).id == id && !is_readable(other, 0));
    FAILS(rdma_connect(id, &(struct rdma_conn_param){.qp_num = 2}), EINVAL);
    FAILS(rdma_resolve_route(id, 0), EINVAL);
    CHECK(!rdma_resolve_route(id, 5000) && is_readable(other, -1));
    destroy(id);
    CHECK(!is_readable(other, 0));
    rdma_destroy_event_channel(other);

    struct itimerval often = {{0, 20000}, {0, 20000}}, never = {0};
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    CHECK(!setitimer(ITIMER_REAL, &often, NULL));
    FAILS(rdma_get_cm_event(clients, &event), EINTR);
    CHECK(!setitimer(ITIMER_REAL, &never, NULL));

    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, wait_for_ever, clients) && !pthread_cancel(thread));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
}

static struct ibv_qp_attr attributes(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(!ibv_query_qp(id->qp, &attr, -1 & 0x1fffff, &init) && attr.qp_state == IBV_QPS_RTS);
    return attr;
}

// The dissector's check looks for these numbers on the wire.
static void connecting(void) {
    static const char filler[256] = {0};
    struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP);
    struct rdma_cm_id *client = new_client(RDMA_PS_TCP, rdma_get_src_port(listener));
    add_qp(client);
    FAILS(rdma_connect(client, &(struct rdma_conn_param){.private_data = filler, .private_data_len = 57}), EINVAL);
    struct rdma_conn_param asked = saying("may I");
    asked.responder_resources = 4, asked.initiator_depth = 2;
    asked.retry_count = 5, asked.rnr_retry_count = 6, asked.flow_control = 1;
    CHECK(!rdma_connect(client, &asked));

    struct rdma_cm_event request = next(servers, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_conn_param heard = request.param.conn;
    struct rdma_cm_id *server = request.id;
    CHECK(request.listen_id == listener && server->verbs == client->verbs);
    CHECK(heard.private_data_len == 56 && !strcmp(heard.private_data, "may I"));
    CHECK(heard.responder_resources == 2 && heard.initiator_depth == 4 && heard.flow_control);
    CHECK(heard.retry_count == 5 && heard.rnr_retry_count == 6 && heard.qp_num == client->qp->qp_num);
    CHECK(!memcmp(rdma_get_peer_addr(server), rdma_get_local_addr(client), 8));
    CHECK(!memcmp(rdma_get_local_addr(server), rdma_get_peer_addr(client), 8));

    // Meanwhile our client repeats its request, which gets an MRA and makes no second event.
    destroy(listener);
    CHECK(!is_readable(servers, 100) && !is_readable(clients, 0));
    add_qp(server);
    struct rdma_conn_param granted = saying("you may");
    granted.responder_resources = 1, granted.initiator_depth = 4, granted.rnr_retry_count = 3;
    CHECK(!rdma_accept(server, &granted));
    heard = next(clients, RDMA_CM_EVENT_ESTABLISHED).param.conn;
    CHECK(heard.private_data_len == 196 && !strcmp(heard.private_data, "you may"));
    CHECK(heard.responder_resources == 4 && heard.initiator_depth == 1 && heard.rnr_retry_count == 3);
    CHECK(next(servers, RDMA_CM_EVENT_ESTABLISHED).id == server);
    FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);

    struct ibv_qp_attr near = attributes(client), far = attributes(server);
    CHECK(near.dest_qp_num == server->qp->qp_num && far.dest_qp_num == client->qp->qp_num);
    CHECK(!((near.sq_psn ^ far.rq_psn) & 0xffffff) && !((far.sq_psn ^ near.rq_psn) & 0xffffff));
    CHECK(near.max_rd_atomic == 1 && near.max_dest_rd_atomic == 4 && near.path_mtu == far.path_mtu);
    CHECK(near.retry_cnt == 5 && far.retry_cnt == 5 && near.rnr_retry == 3 && far.rnr_retry == 6);

    // The answer to a DREQ waits for the application.
    CHECK(!rdma_disconnect(client) && next(servers, RDMA_CM_EVENT_DISCONNECTED).status == 0);
    CHECK(!is_readable(clients, 0) && !rdma_disconnect(server));
    CHECK(next(clients, RDMA_CM_EVENT_DISCONNECTED).status == 0 && !rdma_disconnect(client));
    destroy(server);
    CHECK(next(clients, RDMA_CM_EVENT_TIMEWAIT_EXIT).id == client);
    destroy(client);
}

// Sends a request, with no queue pair behind it.
static struct rdma_cm_id *ask(enum rdma_port_space space, uint16_t port) {
    static uint32_t qp_num = 0x1000;
    struct rdma_cm_id *client = new_client(space, port);
    struct rdma_conn_param asked = saying("may I");
    asked.qp_num = qp_num++;
    CHECK(!rdma_connect(client, &asked));
    return client;
}

static void rejecting(void) {
    struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP);
    uint16_t port = rdma_get_src_port(listener);
    struct rdma_cm_id *client = ask(RDMA_PS_TCP, port);
    struct rdma_cm_id *server = next(servers, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    CHECK(!rdma_reject(server, "not now", 8));
    struct rdma_cm_event event = next(clients, RDMA_CM_EVENT_REJECTED);
    CHECK(event.status == CONSUMER_DEFINED && event.param.conn.private_data_len == 148);
    CHECK(!strcmp(event.param.conn.private_data, "not now"));
    FAILS(rdma_accept(server, &(struct rdma_conn_param){.qp_num = 2}), EINVAL);
    destroy(server), destroy(client);

    // A server that has accepted hears that its client has gone.
    client = ask(RDMA_PS_TCP, port);
    server = next(servers, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    CHECK(!rdma_accept(server, &(struct rdma_conn_param){.qp_num = 0x2000}));
    CHECK(next(clients, RDMA_CM_EVENT_CONNECT_RESPONSE).param.conn.qp_num == 0x2000);
    destroy(client);
    CHECK(next(servers, RDMA_CM_EVENT_REJECTED).status == CONSUMER_DEFINED);
    destroy(server);

    // A request that was never delivered goes with its listener.
    client = ask(RDMA_PS_TCP, port);
    CHECK(is_readable(servers, -1));
    destroy(listener);
    CHECK(next(clients, RDMA_CM_EVENT_REJECTED).status == CONSUMER_DEFINED && !is_readable(servers, 0));
    destroy(client);

    client = ask(RDMA_PS_TCP, port);
    CHECK(next(clients, RDMA_CM_EVENT_REJECTED).status == NOBODY_LISTENS);
    destroy(client);
}

static void *take_rejection(void *channel) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == RDMA_CM_EVENT_REJECTED);
    CHECK(!rdma_ack_cm_event(event));
    return NULL;
}

// Two events that come together wake two threads.
static void waking(void) {
    struct rdma_cm_id *listener = new_id(servers, RDMA_PS_TCP), *askers[2];
    CHECK(!rdma_bind_addr(listener, at(host, 0)) && !rdma_listen(listener, 2));
    pthread_t threads[2];
    for (int index = 0; index < 2; index++)
        askers[index] = ask(RDMA_PS_TCP, rdma_get_src_port(listener));
    for (int index = 0; index < 2; index++)
        CHECK(!pthread_create(&threads[index], NULL, take_rejection, clients));
    CHECK(is_readable(servers, -1) && !is_readable(clients, 100));
    destroy(listener);
    for (int index = 0; index < 2; index++)
        CHECK(!pthread_join(threads[index], NULL));
    destroy(askers[0]), destroy(askers[1]);
}

static void datagram_services(void) {
    struct rdma_cm_id *listener = new_listener(RDMA_PS_UDP);
    uint16_t port = rdma_get_src_port(listener);
    struct rdma_cm_id *client = ask(RDMA_PS_UDP, port);
    struct rdma_cm_event event = next(servers, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *server = event.id;
    CHECK(event.param.ud.private_data_len == 180 && !strcmp(event.param.ud.private_data, "may I"));
    struct rdma_conn_param granted = saying("over here");
    granted.qp_num = 0x3000;
    CHECK(!rdma_accept(server, &granted));
    struct rdma_ud_param heard = next(clients, RDMA_CM_EVENT_ESTABLISHED).param.ud;
    CHECK(heard.qp_num == 0x3000 && heard.qkey == RDMA_UDP_QKEY && heard.ah_attr.is_global);
    CHECK(heard.private_data_len == 136 && !strcmp(heard.private_data, "over here"));
    destroy(server), destroy(client);

    client = ask(RDMA_PS_UDP, port);
    server = next(servers, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    CHECK(!rdma_reject(server, NULL, 0) && next(clients, RDMA_CM_EVENT_UNREACHABLE).status == SIDR_REJECT);
    destroy(server), destroy(client), destroy(listener);

    client = ask(RDMA_PS_UDP, port);
    CHECK(next(clients, RDMA_CM_EVENT_UNREACHABLE).status == SIDR_UNSUPPORTED);
    destroy(client);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && inet_aton(arguments[1], &host));
    CHECK((clients = rdma_create_event_channel()) && (servers = rdma_create_event_channel()));
    malformed_commands();
    binding();
    channels();
    connecting();
    rejecting();
    waking();
    datagram_services();
    return puts("as on Linux") < 0;
}
