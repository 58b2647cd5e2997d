/* Memory that worker 1 has from ucp_mem_map, and active messages with gaps. */
#include "workers.h"
#include <sys/mman.h>

enum { LENGTH = 1 << 20 };
typedef struct { ucp_mem_h memory; ucp_rkey_h key; long *words; } region;

static region allocate(void *place) {
    region made;
    ucp_mem_attr_t about = {UCP_MEM_ATTR_FIELD_ADDRESS};
    void *packed;
    size_t size;
    OK(ucp_mem_map(context, &(ucp_mem_map_params_t){7, place, LENGTH, UCP_MEM_MAP_ALLOCATE | (place ? UCP_MEM_MAP_FIXED : 0)}, &made.memory));
    CHECK(ucp_mem_query(made.memory, &about) == UCS_OK && ucp_rkey_pack(context, made.memory, &packed, &size) == UCS_OK);
    OK(ucp_ep_rkey_unpack(to[1], packed, &made.key));
    ucp_rkey_buffer_release(packed);
    return made.words = about.address, made;
}

static void release(region old) { ucp_rkey_destroy(old.key), OK(ucp_mem_unmap(context, old.memory)); }

static void greet(void) {
    void *receive = ucp_tag_recv_nbx(workers[1], NULL, 0, 1, ALL, &plain);
    CHECK(end(ucp_tag_send_nbx(to[1], NULL, 0, 1, &plain)) == UCS_OK && end(receive) == UCS_OK);
}

/* No worker is given a turn, so each call must end at once. */
static void busy_owner(void) {
    greet();
    void *place = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *here;
    munmap(place, LENGTH);
    for (int is_fixed = 1; is_fixed >= 0; is_fixed--) {
        region shared = allocate(is_fixed ? place : NULL);
        long word = 42, *last = shared.words + LENGTH / sizeof word - 1;
        CHECK(!is_fixed || shared.words == place);
        CHECK(!ucp_put_nbx(to[1], &word, sizeof word, (uintptr_t)last, shared.key, &plain) && !ucp_ep_flush_nbx(to[1], &plain) && *last == 42);
        OK(ucp_rkey_ptr(shared.key, (uintptr_t)last, &here));
        *(long *)here = 43;
        CHECK(here != last && *last == 43 && shared.words[0] == 0);
        release(shared);
    }
}

/* The second region takes the first one's place in their file. */
static void stale_key(void) {
    greet();
    region first = allocate(NULL);
    long word = first.words[0] = 42;
    OK(ucp_mem_unmap(context, first.memory));
    region second = allocate(NULL);
    refusal = ucp_put_nbx(to[1], &word, sizeof word, (uintptr_t)first.words, first.key, &plain);
    CHECK(UCS_PTR_IS_ERR(refusal) && second.words[0] == 0);
    ucp_rkey_destroy(first.key), release(second);
}

/* Its owner's address is asked for only after the key has been packed. */
static void early_key(void) {
    ucp_worker_h late;
    ucp_mem_h memory;
    ucp_address_t *address;
    ucp_rkey_h key;
    void *packed;
    size_t size;
    long word = 42, target = 0;
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &late));
    OK(ucp_mem_map(context, &(ucp_mem_map_params_t){3, &target, sizeof target}, &memory));
    CHECK(ucp_rkey_pack(context, memory, &packed, &size) == UCS_OK && ucp_worker_get_address(late, &address, &size) == UCS_OK);
    ucp_ep_h endpoint = connect_to(workers[0], address, (ucp_err_handler_t){0});
    OK(ucp_ep_rkey_unpack(endpoint, packed, &key));
    void *put = ucp_put_nbx(endpoint, &word, sizeof word, (uintptr_t)&target, key, &plain);
    while (target != word) ucp_worker_progress(late), turn();
    OK(end(put));
    ucp_rkey_destroy(key), ucp_rkey_buffer_release(packed), ucp_worker_release_address(late, address);
    OK(ucp_mem_unmap(context, memory));
    end(ucp_ep_close_nbx(endpoint, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE}));
    ucp_worker_destroy(late);
}

/* A generic datatype that makes its bytes up, seven at a time. */
static size_t most_asked;
static void *begin(void *context, const void *buffer, size_t count) { return (void *)count; }
static size_t size_of(void *state) { return (size_t)state; }
static size_t make(void *state, size_t at, void *into, size_t room) {
    CHECK(at % 7 == 0);
    if (room > most_asked) most_asked = room;
    for (size_t i = 0; i < room / 7 * 7; i++) ((unsigned char *)into)[i] = (at + i) % 251;
    return room / 7 * 7;
}
static ucs_status_t on_made(void *seen, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *about) {
    CHECK(header_length == 5 && !memcmp(header, "front", 5) && !(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV));
    for (size_t i = 0; i < length; i++) CHECK(((unsigned char *)data)[i] == i % 251);
    return *(size_t *)seen = length, UCS_OK;
}
static void eager_gaps(void) {
    size_t seen = 0;
    ucp_request_param_t eager = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS, UCP_AM_SEND_FLAG_EAGER};
    OK(ucp_dt_create_generic(&(ucp_generic_dt_ops_t){.start_pack = begin, .packed_size = size_of, .pack = make}, NULL, &eager.datatype));
    OK(ucp_worker_set_am_recv_handler(workers[1], &(ucp_am_handler_param_t){13, 1, 0, on_made, &seen}));
    for (size_t length = 7; length < 4 * LENGTH; length *= 9) {
        OK(end(ucp_am_send_nbx(to[1], 1, "front", 5, "", length, &eager)));
        while (seen != length) turn();
    }
    CHECK(most_asked <= 64 << 10);
    ucp_dt_destroy(eager.datatype);
}

int main(int count, char **words) {
    const part parts[] = {{"busy-owner", busy_owner}, {"stale-key", stale_key}, {"early-key", early_key}, {"eager-gaps", eager_gaps}};
    run_parts(parts, sizeof parts / sizeof *parts, count > 1 ? words[1] : NULL);
}
