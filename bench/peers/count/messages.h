/* Sending and receiving active messages, as ../../src/count/messages.rs has them. */
#pragma once

#include "harness.h"

enum { MESSAGE_ROUND = 32, MESSAGE_ROUNDS = 4, MESSAGE_LEN = 32 };

struct ends {
    ucp_worker_h sender, receiver;
    ucp_ep_h ep;
    size_t received, len;
};

/* It is not told who sent the message, which would cost UCP a longer header and a look-up. */
static ucs_status_t on_message(void *context, __attribute__((unused)) const void *header,
                               __attribute__((unused)) size_t header_len, void *data, size_t len,
                               __attribute__((unused)) const ucp_am_recv_param_t *about)
{
    struct ends *ends = context;
    CHECK(len == ends->len && *(const uint8_t *)data == ends->received);
    ends->received++;
    return UCS_OK;
}

/* Each message starts with its number in the round, and has been copied when the call returns. */
INLINE void send_round(struct ends *ends, size_t count)
{
    uint8_t message[MESSAGE_LEN] = {0};
    ucp_ep_h ep = ends->ep;
    for (size_t i = 0, len = ends->len; i < count; i++) {
        message[0] = i;
        CHECK(!ucp_am_send_nbx(ep, 0, NULL, 0, message, len, &PLAIN));
    }
}

INLINE void receive_round(struct ends *ends, size_t count)
{
    ucp_worker_h receiver = ends->receiver;
    for (ends->received = 0; ends->received < count;) CHECK(ucp_worker_progress(receiver));
}

NAMED void count_message_send(struct ends *ends, size_t count)
{
    send_round(ends, count);
}

NAMED void count_message_receive(struct ends *ends, size_t count)
{
    receive_round(ends, count);
}

static void connect_ends(struct ends *ends)
{
    ucp_address_t *address;
    size_t len;
    open_context(UCP_FEATURE_AM, &ends->sender);
    open_context(UCP_FEATURE_AM, &ends->receiver);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = 0, .cb = on_message, .arg = ends,
    };
    OK(ucp_worker_set_am_recv_handler(ends->receiver, &handler));
    OK(ucp_worker_get_address(ends->receiver, &address, &len));
    ucp_ep_params_t other = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(ends->sender, &other, &ends->ep));
    ucs_status_ptr_t flush = ucp_ep_flush_nbx(ends->ep, &PLAIN);
    CHECK(!UCS_PTR_IS_ERR(flush));
    while (flush && ucp_request_check_status(flush) == UCS_INPROGRESS)
        if (!(ucp_worker_progress(ends->sender) | ucp_worker_progress(ends->receiver))) sched_yield();
    forget(flush);
}

/* Counts the case of this name, if it is one of these. */
static void messages(const char *wanted)
{
    int sends = !strcmp(wanted, "message_send");
    if (!sends && strcmp(wanted, "message_receive")) return;
    struct ends ends = {.len = MESSAGE_LEN};
    release();
    connect_ends(&ends);
    for (int round = 0; round < 2 * MESSAGE_ROUNDS; round++) {
        if (round == MESSAGE_ROUNDS) case_begins();
        do settle();
        while (ucp_worker_progress(ends.sender) | ucp_worker_progress(ends.receiver));
        if (sends) count_message_send(&ends, MESSAGE_ROUND);
        else send_round(&ends, MESSAGE_ROUND);
        settle();
        if (sends) receive_round(&ends, MESSAGE_ROUND);
        else count_message_receive(&ends, MESSAGE_ROUND);
    }
    case_ends(MESSAGE_ROUND * MESSAGE_ROUNDS);
    release();
    ucp_worker_destroy(ends.sender);
    ucp_worker_destroy(ends.receiver);
}
