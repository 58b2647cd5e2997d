/* Memory that ucp_mem_map allocates. Its owner is worker 1. */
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
    ucs_status_t put = end(ucp_put_nbx(to[1], &word, sizeof word, (uintptr_t)first.words, first.key, &plain));
    CHECK((put != UCS_OK || end(ucp_ep_flush_nbx(to[1], &plain)) != UCS_OK) && second.words[0] == 0);
    ucp_rkey_destroy(first.key), release(second);
}

int main(int count, char **words) {
    const part parts[] = {{"busy-owner", busy_owner}, {"stale-key", stale_key}};
    run_parts(parts, sizeof parts / sizeof *parts, count > 1 ? words[1] : NULL);
}
