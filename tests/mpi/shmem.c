/* OpenSHMEM's puts, gets, atomics and collectives, on the heap and on static data. It prints what they came to. */
#include "check.h"
#include <shmem.h>

enum { LENGTH = 300000 };
static long tickets, guarded, lock, flag, total, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], scratch[SHMEM_REDUCE_SYNC_SIZE];

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), ranks = shmem_n_pes(), next = (me + 1) % ranks;
    for (int i = 0; i < SHMEM_REDUCE_SYNC_SIZE; i++) scratch[i] = SHMEM_SYNC_VALUE;
    unsigned char *heap = shmem_malloc(LENGTH), *own = filled(me, LENGTH);
    long *drawn = shmem_calloc(1, sizeof *drawn);

    shmem_putmem(heap, own, LENGTH, next), shmem_fence(), shmem_long_p(&flag, 1, next);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    CHECK(holds(heap, (me + ranks - 1) % ranks, LENGTH));
    shmem_barrier_all();
    shmem_getmem(memset(own, 0, LENGTH), heap, LENGTH, next);
    CHECK(holds(own, me, LENGTH));

    for (int round = 0; round < 50; round++) {
        *drawn += shmem_long_atomic_fetch_inc(&tickets, 0);
        while (shmem_long_atomic_compare_swap(&lock, 0, 1, 0)) continue;
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + me + 1, 0), shmem_quiet();
        CHECK(shmem_long_atomic_swap(&lock, 0, 0) == 1);
    }
    shmem_barrier_all();
    shmem_long_sum_to_all(&total, drawn, 1, 0, 0, ranks, work, scratch);
    if (me == 0) printf("tickets %ld, their sum %ld, guarded %ld\n", tickets, total, guarded), fflush(stdout);
    shmem_finalize();
}
