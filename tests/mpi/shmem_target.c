/* The target makes no call until the origin's put, atomic and store through a pointer have all taken effect. */
#include "check.h"
#include <sched.h>
#include <shmem.h>

int main(void) {
    shmem_init();
    long *words = shmem_calloc(4, sizeof *words);
    if (shmem_my_pe() == 1) {
        /* The origin reads this, and so begins only once the target has left the library. */
        __atomic_store_n(words, 1, __ATOMIC_RELEASE);
        while (!__atomic_load_n(words + 3, __ATOMIC_ACQUIRE)) sched_yield();
        CHECK(words[1] == 5 && words[2] == 7);
        puts("passed"), fflush(stdout);
    } else if (shmem_my_pe() == 0) {
        while (!shmem_long_g(words, 1)) sched_yield();
        shmem_long_p(words + 1, 5, 1), shmem_quiet();
        CHECK(shmem_long_atomic_fetch_add(words + 2, 7, 1) == 0);
        long *there = shmem_ptr(words + 3, 1);
        CHECK(there);
        __atomic_store_n(there, 1, __ATOMIC_RELEASE);
    }
    shmem_barrier_all();
    shmem_finalize();
}
