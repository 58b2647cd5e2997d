/* Peers that come and go. usage: ucp_peers [PART] */
#include "workers.h"
#include <dirent.h>
#include <malloc.h>

static ucp_ep_h dial(ucp_worker_h from, ucp_worker_h other, ucp_err_handler_t handler) {
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(other, &address, &length));
    ucp_ep_h made = connect_to(from, address, handler);
    return ucp_worker_release_address(other, address), made;
}
static void exchange(ucp_ep_h endpoint, ucp_worker_h receiver) {
    void *receive = ucp_tag_recv_nbx(receiver, NULL, 0, 1, ALL, &plain);
    CHECK(end(ucp_tag_send_sync_nbx(endpoint, NULL, 0, 1, &plain)) == UCS_OK && end(receive) == UCS_OK);
}

typedef struct { long descriptors, mappings, bytes; } holdings;
static holdings held(void) {
    holdings now = {0};
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) now.descriptors++;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);) now.mappings += !!strstr(line, "memfd:");
    closedir(folder), fclose(maps);
    return now.bytes = mallinfo2().uordblks, now;
}

static int heard;
static ucs_status_t hear(void *unused, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *about) {
    return heard++, UCS_OK;
}
static int is_served;
static void *serve(void *unused) {
    while (__atomic_load_n(&is_served, __ATOMIC_ACQUIRE)) ucp_worker_progress(workers[0]), usleep(50);
    return NULL;
}

/* The first worker outlives clients that it calls, that call it, and that it has only had an active message from. */
static void churn(void) {
    ucp_worker_h resident = workers[1];
    holdings early = {0};
    pthread_t server;
    OK(ucp_worker_set_am_recv_handler(workers[0], &(ucp_am_handler_param_t){15, 1, 0, hear}));
    for (int client = 0; client < 180; client++) {
        OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, workers + 1));
        int is_called = client % 3 == 0, before = heard;
        ucp_ep_h endpoint = dial(workers[!is_called], workers[is_called], (ucp_err_handler_t){0});
        exchange(endpoint, workers[is_called]);
        if (client % 3 == 2) {
            OK(end(ucp_am_send_nbx(endpoint, 1, NULL, 0, NULL, 0, &plain)));
            while (heard == before) turn();
        }
        OK(end(ucp_ep_close_nbx(endpoint, &plain)));
        is_served = 1, pthread_create(&server, NULL, serve, NULL);
        ucp_worker_destroy(workers[1]);
        __atomic_store_n(&is_served, 0, __ATOMIC_RELEASE), pthread_join(server, NULL);
        for (int turns = 0; turns < 2000; turns++) ucp_worker_progress(workers[0]);
        if (client == 29) early = held();
    }
    for (int turns = 0; turns < 100; turns++) usleep(1000), ucp_worker_progress(workers[0]);
    holdings late = held();
    printf("%ld descriptors, %ld mappings and %ld bytes more\n", late.descriptors - early.descriptors, late.mappings - early.mappings, late.bytes - early.bytes);
    /* Each of the 50 reply endpoints stays valid for a while, in a hundred bytes or so. */
    CHECK(late.descriptors <= early.descriptors && late.mappings <= early.mappings && late.bytes < early.bytes + 50 * 200);
    workers[1] = resident;
}

static void count_call(void *calls, ucp_ep_h endpoint, ucs_status_t status) { CHECK(status < 0), ++*(int *)calls; }

/* An endpoint that has sent nothing reports the death of its peer. */
static void idle_death(void) {
    int channel[2], calls = 0;
    char address[2048];
    CHECK(!pipe(channel));
    pid_t child = fork();
    if (!child) {
        ucp_address_t *own;
        size_t length;
        start(UCS_THREAD_MODE_SINGLE);
        OK(ucp_worker_get_address(workers[0], &own, &length));
        CHECK(write(channel[1], own, length) == length);
        for (alarm(60);; usleep(1000)) turn();
    }
    CHECK(read(channel[0], address, sizeof address) > 0);
    ucp_ep_h idle = connect_to(workers[0], (void *)address, (ucp_err_handler_t){count_call, &calls});
    for (int turns = 0; turns < 100; turns++) usleep(1000), turn();
    CHECK(!calls), kill(child, SIGKILL), waitpid(child, NULL, 0);
    for (int turns = 0; !calls; turns++) CHECK(turns < 6000), usleep(5000), turn();
    OK(end(ucp_ep_close_nbx(idle, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE})));
    exchange(to[1], workers[1]);
    CHECK(calls == 1);
}

/* What a client sent before it left can still be received. */
static void late_receive(void) {
    ucp_worker_h client;
    long word = 7, room = 0;
    pthread_t server;
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &client));
    void *send = ucp_tag_send_nbx(dial(client, workers[0], (ucp_err_handler_t){0}), &word, sizeof word, 5, &plain);
    while (UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS) ucp_worker_progress(client), turn();
    OK(end(send));
    is_served = 1, pthread_create(&server, NULL, serve, NULL);
    ucp_worker_destroy(client), usleep(100000);
    __atomic_store_n(&is_served, 0, __ATOMIC_RELEASE), pthread_join(server, NULL);
    CHECK(end(ucp_tag_recv_nbx(workers[0], &room, sizeof room, 5, ALL, &plain)) == UCS_OK && room == word);
    exchange(to[1], workers[1]);
}

static const ucp_request_param_t force = {UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE};
static char long_data[1 << 20], long_room[1 << 20];

/* The second endpoint is likely to have the first one's address, and must not cancel its send. */
static void successor(void) {
    ucp_ep_h first = dial(workers[0], workers[1], (ucp_err_handler_t){0});
    exchange(first, workers[1]);
    void *send = ucp_tag_send_nbx(first, long_data, sizeof long_data, 9, &plain), *closing = ucp_ep_close_nbx(first, &plain);
    OK(end(ucp_ep_close_nbx(dial(workers[0], workers[1], (ucp_err_handler_t){0}), &force)));
    OK(end(ucp_tag_recv_nbx(workers[1], long_room, sizeof long_room, 9, ALL, &plain)));
    CHECK(end(send) == UCS_OK && end(closing) == UCS_OK);
}

/* The second worker has made no progress since the first cut their connection. */
static void reconnect(void) {
    exchange(to[1], workers[1]), exchange(to[0], workers[0]);
    void *send = ucp_tag_send_nbx(to[1], long_data, sizeof long_data, 9, &plain);
    while (!ucp_tag_probe_nb(workers[1], 9, ALL, 0, &(ucp_tag_recv_info_t){0})) turn();
    ucp_ep_close_nbx(to[1], &force), to[1] = NULL;
    while (ucp_request_check_status(send) == UCS_INPROGRESS) ucp_worker_progress(workers[0]);
    CHECK(end(send) != UCS_OK), usleep(200000);
    ucp_ep_h old = to[0];
    exchange(to[0] = dial(workers[1], workers[0], (ucp_err_handler_t){0}), workers[0]);
    end(ucp_ep_close_nbx(old, &force));
}

int main(int count, char **arguments) {
    static const part parts[] = {{"idle-death", idle_death}, {"churn", churn}, {"late-receive", late_receive},
        {"successor", successor}, {"reconnect", reconnect}};
    run_parts(parts, sizeof parts / sizeof *parts, arguments[1]);
}
