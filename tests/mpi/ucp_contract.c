/* What `ucp.h` promises of order, flushing, closing and flags. usage: ucp_contract PART */
#include "workers.h"
#include <sys/mman.h>
#include <time.h>

#define FLAGS(bits) (&(ucp_request_param_t){UCP_OP_ATTR_FIELD_FLAGS, (bits)})
#define AT_ONCE (&(ucp_request_param_t){UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL})
static char big[1 << 20];
static long words[2];

static void meet(void) {
    void *send = ucp_tag_send_sync_nbx(to[1], NULL, 0, 99, &plain);
    CHECK(end(ucp_tag_recv_nbx(workers[1], NULL, 0, 99, ALL, &plain)) == UCS_OK && end(send) == UCS_OK);
    for (int i = 0; i < 100; i++) turn();
}
/* Waits while the second worker is busy. */
static ucs_status_t end_alone(void *request) {
    for (time_t limit = time(NULL) + 20; UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;) {
        CHECK(time(NULL) < limit);
        ucp_worker_progress(workers[0]);
    }
    return end(request);
}
static void let_go(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request) ucp_request_free(request);
}
static ucp_ep_h dial(ucp_ep_params_t params) {
    size_t length;
    ucp_ep_h made;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    OK(ucp_worker_get_address(workers[1], (ucp_address_t **)&params.address, &length));
    OK(ucp_ep_create(workers[0], &params, &made));
    return ucp_worker_release_address(workers[1], (void *)params.address), made;
}
static ucp_mem_h memory;
static ucp_rkey_h share_words(void) {
    ucp_rkey_h key;
    void *packed;
    size_t size;
    words[0] = words[1] = 0;
    OK(ucp_mem_map(context, &(ucp_mem_map_params_t){3, words, sizeof words}, &memory));
    CHECK(ucp_rkey_pack(context, memory, &packed, &size) == UCS_OK && ucp_ep_rkey_unpack(to[1], packed, &key) == UCS_OK);
    return ucp_rkey_buffer_release(packed), meet(), key;
}

static struct { int count; long word; uint64_t attributes; ucs_status_t answer; } heard;
static char events[16];
static ucs_status_t hear(void *argument, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *about) {
    heard.count++, heard.word = words[1], heard.attributes = about->recv_attr;
    if (argument) strcat(events, "h");
    return heard.answer;
}
static void listen_for(void *argument) {
    memset(&heard, 0, sizeof heard);
    OK(ucp_worker_set_am_recv_handler(workers[1], &(ucp_am_handler_param_t){15, 1, 0, hear, argument}));
}
static void note(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused) { strcat(events, "r"), ucp_request_release(request); }
static void *noted_receive(ucp_tag_t tag) {
    return ucp_tag_recv_nbx(workers[1], NULL, 0, tag, ALL, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = note});
}

/* Callbacks come from progress alone, and in the order of their events. */
static void order(void) {
    meet(), listen_for(events), *events = 0;
    noted_receive(1), noted_receive(2), noted_receive(3);
    for (int tag = 1; tag <= 3; tag++) {
        OK(end_alone(ucp_tag_send_nbx(to[1], NULL, 0, tag, &plain)));
        OK(end_alone(ucp_am_send_nbx(to[1], 1, NULL, 0, NULL, 0, &plain)));
    }
    OK(end_alone(ucp_tag_send_nbx(to[1], NULL, 0, 4, &plain)));
    for (ucp_tag_recv_info_t info; !ucp_tag_probe_nb(workers[1], 4, ALL, 0, &info) || heard.count < 3;) turn();
    void *there = noted_receive(4);
    CHECK(!strcmp(events, "rhrhrh"));
    ucp_worker_progress(workers[1]);
    CHECK(!strcmp(events, "rhrhrhr"));

    /* Its callback has released it already, and it must not be handed out twice. */
    ucp_request_release(there);
    void *first = ucp_tag_recv_nbx(workers[1], NULL, 0, 5, ALL, &plain), *second = ucp_tag_recv_nbx(workers[1], NULL, 0, 5, ALL, &plain);
    CHECK(first != second);
    ucp_request_cancel(workers[1], first), ucp_request_cancel(workers[1], second);
    CHECK(end(first) == UCS_ERR_CANCELED && end(second) == UCS_ERR_CANCELED);
}

static void fence(void) {
    ucp_rkey_h key = share_words();
    static long values[] = {1, 2, 3};
    listen_for(NULL);
    for (int by_tag = 0; by_tag < 2; by_tag++) {
        CHECK(ucp_put_nbi(to[1], values, 8, (uint64_t)words, key) >= UCS_OK && ucp_worker_fence(workers[0]) == UCS_OK);
        CHECK(ucp_put_nbi(to[1], values + 1 + by_tag, 8, (uint64_t)(words + 1), key) >= UCS_OK && ucp_worker_fence(workers[0]) == UCS_OK);
        let_go(by_tag ? ucp_tag_send_nbx(to[1], NULL, 0, 1, &plain) : ucp_am_send_nbx(to[1], 1, NULL, 0, NULL, 0, &plain));
        for (ucp_tag_recv_info_t info; by_tag ? !ucp_tag_probe_nb(workers[1], 1, ALL, 0, &info) : !heard.count;) turn();
        CHECK(by_tag ? words[1] == 3 : heard.word == 2);
    }
    /* A fence does not swallow a refusal. */
    OK(ucp_mem_unmap(context, memory));
    CHECK(ucp_put_nbi(to[1], values, 8, (uint64_t)words, key) >= UCS_OK && ucp_worker_fence(workers[0]) == UCS_OK);
    CHECK(end(ucp_worker_flush_nbx(workers[0], &plain)) == UCS_ERR_INVALID_PARAM);
    ucp_rkey_destroy(key);
}

/* After a flush the sender may go away, however far ahead it was. */
static void flush(void) {
    enum { COUNT = 1000 };
    meet(), listen_for(NULL);
    for (int i = 0; i < COUNT; i++) let_go(ucp_am_send_nbx(to[1], 1, NULL, 0, big, 4000, &plain)), let_go(ucp_tag_send_nbx(to[1], big, 4000, 1, &plain));
    OK(end(ucp_worker_flush_nbx(workers[0], &plain)));
    for (int i = 0; i < COUNT; i++) {
        void *receive = ucp_tag_recv_nbx(workers[1], big, 4000, 1, ALL, &plain);
        for (time_t limit = time(NULL) + 20; heard.count < COUNT || (receive && ucp_request_check_status(receive) == UCS_INPROGRESS);) {
            CHECK(time(NULL) < limit);
            ucp_worker_progress(workers[1]);
        }
        OK(end(receive));
    }
}

/* These wait at their sender, whose worker may be destroyed once the close has ended. */
static void close_then_leave(void) {
    enum { COUNT = 10, LENGTH = 40000 };
    meet();
    for (int i = 0; i < COUNT; i++) let_go(ucp_tag_send_nbx(to[1], big, LENGTH, 1, &plain));
    OK(end(ucp_ep_close_nbx(to[1], &plain))), to[1] = NULL;
    OK(end(ucp_ep_close_nbx(to[0], &plain))), to[0] = NULL;
    ucp_worker_h leaver = workers[0];
    workers[0] = workers[1];
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, (void *(*)(void *))(void *)ucp_worker_destroy, leaver));
    for (time_t until = time(NULL) + 2; time(NULL) < until;) turn();
    for (int i = 0; i < COUNT; i++) OK(end(ucp_tag_recv_nbx(workers[1], big, LENGTH, 1, ALL, &plain)));
    pthread_join(thread, NULL);
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, workers));
}

static void *kept[2];
static ucs_status_t keep(void *count, void *data, size_t length, ucp_ep_h from, unsigned flags) {
    CHECK(flags == UCP_CB_PARAM_FLAG_DATA);
    return kept[(*(int *)count)++] = data, UCS_INPROGRESS;
}

static void older_flags(void) {
    int count = 0;
    ucp_worker_h edged;
    OK(ucp_worker_set_am_handler(workers[1], 2, keep, &count, UCP_AM_FLAG_PERSISTENT_DATA));
    OK(end(ucp_am_send_nbx(to[1], 2, NULL, 0, "one", 4, &plain))), OK(end(ucp_am_send_nbx(to[1], 2, NULL, 0, "two", 4, &plain)));
    while (count < 2) turn();
    CHECK(!strcmp(kept[0], "one") && !strcmp(kept[1], "two"));
    ucp_am_data_release(workers[1], kept[0]), ucp_am_data_release(workers[1], kept[1]);
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_EVENTS, .events = UCP_WAKEUP_EDGE}, &edged) == UCS_ERR_UNSUPPORTED);
}

static void forced_close(void) {
    /* Before the other worker has heard of the connection. */
    void *send = ucp_tag_send_nbx(to[1], big, sizeof big, 1, &plain);
    CHECK(!ucp_ep_close_nbx(to[1], FLAGS(UCP_EP_CLOSE_FLAG_FORCE)) && end_alone(send) == UCS_ERR_CANCELED);
    to[1] = dial((ucp_ep_params_t){0});

    /* One with nothing under way harms no other. */
    ucp_rkey_h key = share_words();
    long into = 0;
    void *get = ucp_get_nbx(to[1], &into, 8, (uint64_t)words, key, &plain);
    words[0] = 77, send = ucp_tag_send_nbx(to[1], big, sizeof big, 1, &plain);
    CHECK(!ucp_ep_close_nbx(dial((ucp_ep_params_t){0}), FLAGS(UCP_EP_CLOSE_FLAG_FORCE)));
    ucp_worker_progress(workers[0]);
    CHECK(ucp_request_check_status(get) == UCS_INPROGRESS);

    ucp_rkey_destroy(key);
    CHECK(!ucp_ep_close_nbx(to[1], FLAGS(UCP_EP_CLOSE_FLAG_FORCE)) && end_alone(get) == UCS_ERR_CANCELED && end_alone(send) == UCS_ERR_CANCELED);
    to[1] = dial((ucp_ep_params_t){0}), meet();
    CHECK(into == 0 && ucp_mem_unmap(context, memory) == UCS_OK);
}

static void destroy(void) {
    meet(), let_go(ucp_tag_send_nbx(to[1], big, sizeof big, 1, &plain));
    /* A wait for the peer would outlast this. */
    alarm(20), ucp_worker_destroy(workers[0]), alarm(0);
    workers[0] = NULL, to[0] = to[1] = NULL;
}

static void rendezvous(void) {
    int is_never = getenv("UCX_RNDV_THRESH") != NULL;
    struct { size_t length; unsigned flags; int is_rendezvous; } rows[] = {
        {0, UCP_AM_SEND_FLAG_RNDV, 1}, {64, UCP_AM_SEND_FLAG_RNDV, 1}, {64, 0, 0}, {sizeof big, UCP_AM_SEND_FLAG_EAGER, 0}, {sizeof big, 0, !is_never}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        listen_for(NULL);
        OK(end(ucp_am_send_nbx(to[1], 1, NULL, 0, big, rows[i].length, FLAGS(rows[i].flags))));
        while (!heard.count) turn();
        CHECK(!(heard.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV) == !rows[i].is_rendezvous);
    }
    REFUSED(ucp_am_send_nbx(to[1], 1, NULL, 0, big, 8, FLAGS(UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_EAGER)), UCS_ERR_INVALID_PARAM);

    /* The sender gets the handler's status, with no further call of the receiver's. */
    listen_for(NULL), heard.answer = UCS_ERR_REJECTED;
    void *send = ucp_am_send_nbx(to[1], 1, NULL, 0, big, sizeof big, FLAGS(UCP_AM_SEND_FLAG_RNDV));
    while (!heard.count) turn();
    CHECK(end_alone(send) == UCS_ERR_REJECTED);
    CHECK(end(ucp_am_send_nbx(to[1], 2, NULL, 0, big, 8, FLAGS(UCP_AM_SEND_FLAG_RNDV))) == UCS_ERR_INVALID_PARAM);
}

static void at_once(void) {
    ucp_rkey_h key = share_words();
    ucp_request_param_t word = {UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    long value = 20, in = 0;
    listen_for(NULL);
    CHECK(!ucp_put_nbx(to[1], &value, 8, (uint64_t)words, key, AT_ONCE) && !ucp_atomic_op_nbx(to[1], UCP_ATOMIC_OP_ADD, &value, 1, (uint64_t)words, key, &word));
    REFUSED(ucp_tag_recv_nbx(workers[1], &in, 8, 1, ALL, AT_ONCE), UCS_ERR_NO_RESOURCE);
    CHECK(!ucp_tag_send_nbx(to[1], &value, 8, 1, AT_ONCE) && !ucp_am_send_nbx(to[1], 1, NULL, 0, &value, 8, AT_ONCE));
    value = 0;
    REFUSED(ucp_get_nbx(to[1], &in, 8, (uint64_t)words, key, AT_ONCE), UCS_ERR_NO_RESOURCE);
    REFUSED(ucp_tag_send_nbx(to[1], big, sizeof big, 2, AT_ONCE), UCS_ERR_NO_RESOURCE);
    CHECK(end(ucp_ep_flush_nbx(to[1], &plain)) == UCS_OK && !ucp_ep_flush_nbx(to[1], AT_ONCE));
    while (!heard.count) turn();
    CHECK(words[0] == 40 && !ucp_tag_recv_nbx(workers[1], &in, 8, 1, ALL, AT_ONCE) && in == 20);
    REFUSED(ucp_put_nbx(to[1], &value, 8, (uint64_t)words, key, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_REMOTE}), UCS_ERR_UNSUPPORTED);
    ucp_rkey_destroy(key), OK(ucp_mem_unmap(context, memory));
}

static void count_call(void *calls, ucp_ep_h endpoint, ucs_status_t status) { ++*(int *)calls; }
static void fields(void) {
    ucp_context_h other;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_config_t *config;
    ucp_context_attr_t of_context = {UCP_ATTR_FIELD_NAME};
    ucp_worker_attr_t of_worker = {UCP_WORKER_ATTR_FIELD_NAME};
    OK(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME, UCP_FEATURE_TAG, .name = "one"}, NULL, &other));
    OK(ucp_worker_create(other, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_NAME, .name = "two"}, &worker));
    CHECK(ucp_context_query(other, &of_context) == UCS_OK && !strcmp(of_context.name, "one"));
    CHECK(ucp_worker_query(worker, &of_worker) == UCS_OK && !strcmp(of_worker.name, "two"));
    ucp_worker_destroy(worker), ucp_cleanup(other);

    CHECK(ucp_config_read(NULL, "/dev/null", &config) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_context_query(context, &(ucp_context_attr_t){UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE}) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 3}, &worker) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_create(workers[0], &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_FLAGS, .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER}, &endpoint) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_ep_query(to[1], &(ucp_ep_attr_t){UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR}) == UCS_ERR_NOT_CONNECTED);

    unsigned char resident = 0;
    ucp_mem_attr_t of_memory = {UCP_MEM_ATTR_FIELD_ADDRESS};
    CHECK(ucp_mem_map(context, &(ucp_mem_map_params_t){6, NULL, 8, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK}, &memory) == UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_map(context, &(ucp_mem_map_params_t){6, NULL, 8, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_LOCK}, &memory));
    CHECK(ucp_mem_query(memory, &of_memory) == UCS_OK && !mincore(of_memory.address, 8, &resident) && resident & 1);
    CHECK(ucp_mem_advise(context, memory, &(ucp_mem_advise_params_t){7, of_memory.address, 9}) == UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_unmap(context, memory));

    /* The error handler gets `user_data` in place of its own argument. */
    int calls = 0, wrong = 0;
    ucp_ep_attr_t of_endpoint = {UCP_EP_ATTR_FIELD_NAME};
    endpoint = dial((ucp_ep_params_t){UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_USER_DATA | UCP_EP_PARAM_FIELD_NAME,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {count_call, &wrong}, .user_data = &calls, .name = "three"});
    CHECK(ucp_ep_query(endpoint, &of_endpoint) == UCS_OK && !strcmp(of_endpoint.name, "three"));
    meet(), ucp_worker_destroy(workers[1]), workers[1] = NULL, to[0] = NULL;
    for (int turns = 0; !calls && !wrong; turns++) CHECK(turns < 3000), usleep(5000), ucp_worker_progress(workers[0]);
    CHECK(calls == 1 && !wrong);
}

int main(int count, char **arguments) {
    static const part parts[] = {{"order", order}, {"fence", fence}, {"flush", flush}, {"forced-close", forced_close}, {"destroy", destroy},
        {"rendezvous", rendezvous}, {"at-once", at_once}, {"fields", fields}, {"close", close_then_leave}, {"older-flags", older_flags}};
    run_parts(parts, sizeof parts / sizeof *parts, arguments[1]);
}
