// Uses every call of the C library, against examples/peer.rs and against itself.

#include <bellpull.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The Rust peer's board.
enum { COUNTER = 0, SUMS = 8, WORD = 24, GREETING = 64, ANSWER = 128, BULK = 4096 };
enum { BULK_LEN = 300000, THREADS = 4 };

#define CHECK(condition) check((condition), #condition, __LINE__)
#define FAILS(status, call) CHECK((call) == (status))
#define OK(call) FAILS(BELLPULL_OK, call)

static void check(bool holds, const char *text, int line) {
    if (!holds) {
        fprintf(stderr, "check.c:%d: not so: %s\nlast error: %s\n", line, text,
                bellpull_error_message());
        exit(1);
    }
}

static bellpull_engine engine;
static bellpull_worker worker;
static bellpull_peer peer;
static bellpull_key key;

static void keys(void) {
    const char *hex = getenv("RUST_PEER_KEY");
    unsigned char packed[512];
    size_t len = 0;
    while (hex && len < sizeof packed && sscanf(hex + 2 * len, "%2hhx", &packed[len]) == 1)
        len++;

    bellpull_key unpacked, empty = {0};
    char greeting[16] = "";
    FAILS(BELLPULL_MALFORMED, bellpull_key_unpack(peer, NULL, 0, &unpacked));
    FAILS(BELLPULL_MALFORMED, bellpull_key_unpack(peer, packed, len - 1, &unpacked));
    FAILS(BELLPULL_NOT_FOUND, bellpull_key_look_up(peer, "no such key", &unpacked));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_get(peer, empty, GREETING, greeting, 15));
    CHECK(strcmp(bellpull_error_message(), "the key is empty") == 0);

    OK(bellpull_key_unpack(peer, packed, len, &unpacked));
    OK(bellpull_key_len(unpacked, &len));
    CHECK(len == 1 << 20);
    OK(bellpull_get(peer, unpacked, GREETING, greeting, 15));
    CHECK(strcmp(greeting, "hello from Rust") == 0);
    OK(bellpull_key_close(unpacked));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_key_close(unpacked));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_get(peer, unpacked, GREETING, greeting, 15));
}

static void release(void *start, size_t len, void *context) {
    free(start);
    atomic_fetch_add((atomic_size_t *)context, len);
}

static atomic_size_t released;

static void transfers(void) {
    unsigned char *own = malloc(BULK_LEN);
    CHECK(own != NULL);
    for (size_t at = 0; own && at < BULK_LEN; at++)
        own[at] = (unsigned char)(at % 251);

    bellpull_memory source, sink;
    bellpull_request request;
    FAILS(BELLPULL_BAD_HANDLE, bellpull_memory_register((bellpull_engine){0}, own, BULK_LEN, 0,
                                                        release, &released, &source));
    OK(bellpull_memory_register(engine, own, BULK_LEN, 0, release, &released, &source));
    OK(bellpull_put_from(peer, key, BULK, source, 0, BULK_LEN, &request));
    CHECK(released == 0);
    OK(bellpull_memory_close(source)); // The put keeps it.
    OK(bellpull_request_wait(request, NULL));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_request_wait(request, NULL));

    OK(bellpull_memory_allocate(engine, BULK_LEN, 0, &sink));
    OK(bellpull_get_into(peer, key, BULK, sink, 0, BULK_LEN, &request));
    for (bool done = false; !done;)
        OK(bellpull_request_test(request, &done));
    OK(bellpull_request_wait(request, NULL));
    void *start;
    OK(bellpull_memory_address(sink, &start));
    for (size_t at = 0; at < BULK_LEN; at++)
        CHECK(((const unsigned char *)start)[at] == at % 251);
    FAILS(BELLPULL_OUT_OF_BOUNDS, bellpull_get_into(peer, key, 0, sink, SIZE_MAX, 2, NULL));
    OK(bellpull_memory_close(sink));

    OK(bellpull_put(peer, key, ANSWER, "hello mars", 10, &request));
    OK(bellpull_request_close(request));
    OK(bellpull_peer_fence(peer));
    OK(bellpull_put(peer, key, ANSWER + 6, "Rust", 4, NULL));
    OK(bellpull_peer_flush(peer));

    FAILS(BELLPULL_OUT_OF_BOUNDS, bellpull_put(peer, key, (1 << 20) - 1, "ab", 2, NULL));
    CHECK(!bellpull_error_may_have_applied());
    FAILS(BELLPULL_INVALID_INPUT, bellpull_put(peer, key, 0, NULL, 1, NULL));
    FAILS(BELLPULL_INVALID_INPUT, bellpull_put(peer, key, 0, "ab", SIZE_MAX, NULL));
}

static void *add(void *unused) {
    for (int count = 0; count < 100; count++)
        OK(bellpull_fetch_add(peer, key, COUNTER, 1, NULL, NULL));
    return unused;
}

static void atomics(void) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, add, NULL) == 0);
    for (int index = 0; index < THREADS; index++)
        CHECK(pthread_join(threads[index], NULL) == 0);

    uint64_t held = 1;
    bellpull_request request;
    OK(bellpull_compare_swap(peer, key, WORD, 0, 7, &held, NULL));
    CHECK(held == 0);
    OK(bellpull_fetch_add(peer, key, WORD, 1, NULL, &request));
    OK(bellpull_request_wait(request, &held));
    CHECK(held == 7);
    FAILS(BELLPULL_MISALIGNED, bellpull_fetch_add(peer, key, WORD + 1, 1, NULL, NULL));

    int16_t narrow = -3;
    OK(bellpull_atomic(peer, key, WORD, BELLPULL_INT16, BELLPULL_MIN, &narrow, &narrow));
    CHECK(narrow == 8);
    OK(bellpull_get(peer, key, WORD, &held, sizeof held));
    CHECK(held == 0xfffd);

    double terms[] = {1, 2}, before[2];
    OK(bellpull_accumulate(peer, key, SUMS, BELLPULL_DOUBLE, BELLPULL_SUM, terms, NULL, 2));
    OK(bellpull_accumulate(peer, key, SUMS, BELLPULL_DOUBLE, BELLPULL_SUM, terms, before, 2));
    CHECK(before[0] == 1.5 && before[1] == 3.5);
    FAILS(BELLPULL_INVALID_INPUT,
          bellpull_accumulate(peer, key, SUMS, BELLPULL_DOUBLE, BELLPULL_SUM, terms, terms, 2));
    FAILS(BELLPULL_INVALID_INPUT,
          bellpull_accumulate(peer, key, SUMS, BELLPULL_SUM, BELLPULL_DOUBLE, terms, NULL, 2));
}

static void *accept_one(void *listener) {
    static bellpull_peer accepted;
    OK(bellpull_accept(worker, *(bellpull_listener *)listener, 30000, &accepted));
    return &accepted;
}

static void being_a_target(void) {
    bellpull_memory memory;
    bellpull_grant grant;
    OK(bellpull_memory_allocate(engine, 4096, BELLPULL_SHARED, &memory));
    OK(bellpull_memory_write(memory, 8, "old", 3));
    OK(bellpull_memory_grant(memory, 8, 8, BELLPULL_READ | BELLPULL_WRITE, &grant));
    OK(bellpull_grant_publish(grant, "mine"));
    char packed[512], address[32], text[4] = "";
    size_t len;
    OK(bellpull_grant_pack(grant, NULL, 0, &len));
    FAILS(BELLPULL_OUT_OF_BOUNDS, bellpull_grant_pack(grant, packed, len - 1, &len));
    OK(bellpull_grant_pack(grant, packed, sizeof packed, &len));

    bellpull_listener listener;
    bellpull_listen_options guarded = {.size = sizeof guarded, .secret = "sesame", .secret_len = 6};
    bellpull_connect_options knows = {.size = sizeof knows, .secret = "sesame", .secret_len = 6};
    bellpull_worker origin;
    bellpull_peer target, self;
    uint16_t port;
    OK(bellpull_listen(engine, "127.0.0.1:0", &guarded, &listener));
    OK(bellpull_listener_port(listener, &port));
    snprintf(address, sizeof address, "127.0.0.1:%d", port);
    OK(bellpull_worker_create(engine, &origin));
    FAILS(BELLPULL_TIMED_OUT, bellpull_accept(worker, listener, 0, &target));
    FAILS(BELLPULL_PERMISSION_DENIED, bellpull_connect(origin, address, NULL, &target));

    pthread_t thread;
    void *accepted;
    CHECK(pthread_create(&thread, NULL, accept_one, &listener) == 0);
    OK(bellpull_connect(origin, address, &knows, &target));
    CHECK(pthread_join(thread, &accepted) == 0);

    bellpull_key mine;
    OK(bellpull_key_unpack(target, packed, len, &mine));
    OK(bellpull_put(target, mine, 0, "n", 1, NULL));
    OK(bellpull_memory_read(memory, 8, text, 3));
    CHECK(strcmp(text, "nld") == 0);
    FAILS(BELLPULL_PERMISSION_DENIED, bellpull_fetch_add(target, mine, 0, 1, NULL, NULL));
    FAILS(BELLPULL_FOREIGN_KEY, bellpull_put(peer, mine, 0, "n", 1, NULL));
    OK(bellpull_loopback(origin, &self));
    OK(bellpull_get(self, mine, 1, text, 2));
    CHECK(strcmp(text, "ldd") == 0);

    OK(bellpull_worker_close(origin));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_put(target, mine, 0, "n", 1, NULL));
    OK(bellpull_peer_close(target));
    OK(bellpull_peer_close(self));
    bellpull_peer_close(*(bellpull_peer *)accepted); // It may have heard of the cut.
    OK(bellpull_key_close(mine));
    OK(bellpull_listener_close(listener));
    OK(bellpull_grant_close(grant));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_grant_close(grant));
    OK(bellpull_memory_close(memory));
}

static void options_of_other_versions(void) {
    bellpull_engine other;
    bellpull_engine_options older = {.size = offsetof(bellpull_engine_options, path), .flags = ~0u};
    OK(bellpull_engine_open(&older, &other));
    OK(bellpull_engine_close(other));

    struct {
        bellpull_engine_options known;
        uint64_t novelty;
    } newer = {.known = {.size = sizeof newer}, .novelty = 1};
    FAILS(BELLPULL_UNSUPPORTED, bellpull_engine_open(&newer.known, &other));
    memset(&newer.novelty, 0, sizeof newer.novelty);
    OK(bellpull_engine_open(&newer.known, &other));
    OK(bellpull_engine_close(other));

    FAILS(BELLPULL_INVALID_INPUT, bellpull_engine_open(&(bellpull_engine_options){0}, &other));
    FAILS(BELLPULL_INVALID_INPUT, bellpull_engine_open(NULL, NULL));
    FAILS(BELLPULL_BAD_HANDLE, bellpull_engine_close((bellpull_engine){worker.id}));
}

int main(void) {
    OK(bellpull_engine_open(NULL, &engine));
    OK(bellpull_worker_create(engine, &worker));
    OK(bellpull_connect(worker, getenv("RUST_PEER"), NULL, &peer));
    OK(bellpull_key_look_up(peer, "board", &key));

    keys();
    transfers();
    atomics();
    being_a_target();
    options_of_other_versions();

    OK(bellpull_engine_close(engine)); // What was made from it goes on.
    FAILS(BELLPULL_BAD_HANDLE, bellpull_engine_close(engine));
    OK(bellpull_worker_progress(worker));
    OK(bellpull_worker_flush(worker));
    OK(bellpull_key_close(key));
    OK(bellpull_peer_close(peer));
    OK(bellpull_worker_close(worker));
    CHECK(released == BULK_LEN);
    printf("libbellpull %s passes\n", bellpull_version());
    return 0;
}
