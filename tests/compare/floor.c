/* What this machine allows between two pinned processes, with no library in between.
 * Prints "test<TAB>bytes<TAB>value<TAB>unit": one-way time of 8 bytes, or of 8 KiB to 4 MiB, that are echoed back.
 *   line          one cache line bounced between the cores
 *   ring          one line each way, in two rings: the floor for a small message
 *   pipeline      two copies through shared fragments, sender and receiver overlapping
 *   streamed      the same, but the sender's stores bypass its cache; an ordinary copy where there are no such
 *   cma           the receiver reads the sender's memory
 *   cma-split     the receiver reads one half while the sender writes the other
 *   shared-split  both buffers are shared memory, and each side copies one half
 * usage: floor TEST... */
#define _GNU_SOURCE
#ifdef __SSE2__
#include <emmintrin.h>
#endif
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { REPS = 7, MAX = 4 << 20, SLOTS = 256, FRAGMENTS = 8, FRAGMENT = 32 << 10 };
enum { MEET, FILLED = 2, DRAINED = 4, RINGS = 6 }; /* indices of counters, one per side each */
static struct { _Alignas(128) atomic_long n; } *counter;
static char *private, *shared[2], *staging;
static pid_t peer;
static int me;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}
static void await(int i, long v) { while (atomic_load_explicit(&counter[i].n, memory_order_acquire) < v) {} }
static void post(int i, long v) { atomic_store_explicit(&counter[i].n, v, memory_order_release); }
static void meet(void) {
    static long met;
    post(MEET + me, ++met), await(MEET + !me, met);
}
static void cross(int write, size_t at, size_t n) {
    struct iovec v = {private + at, n};
    if ((write ? process_vm_writev : process_vm_readv)(peer, &v, 1, &v, 1, 0) != (ssize_t)n) perror("cma"), exit(1);
}

/* Each of these moves n bytes from side `from` to the other side. */
static void line(int from, size_t n) {
    static long turn;
    (void)n, turn++, from == me ? post(RINGS + 2 * SLOTS, turn) : await(RINGS + 2 * SLOTS, turn);
}
static void ring(int from, size_t n) {
    static long turn[2];
    int slot = RINGS + from * SLOTS + ++turn[from] % SLOTS;
    (void)n, from == me ? post(slot, turn[from]) : await(slot, turn[from]);
}
static void *bypass(void *to, const void *from, size_t n) {
#ifdef __SSE2__
    for (size_t i = 0; i < n / 16; i++) _mm_stream_si128((__m128i *)to + i, _mm_load_si128((const __m128i *)from + i));
    return _mm_sfence(), to;
#else
    return memcpy(to, from, n);
#endif
}
static void fragments(int from, size_t n, void *(*fill)(void *, const void *, size_t)) {
    static long sent[2];
    size_t step = n / 4 < FRAGMENT ? n / 4 : FRAGMENT;
    for (size_t at = 0; at < n; at += step) {
        long k = ++sent[from];
        char *fragment = staging + (from * FRAGMENTS + k % FRAGMENTS) * FRAGMENT;
        if (from == me) await(DRAINED + from, k - FRAGMENTS), fill(fragment, private + at, step), post(FILLED + from, k);
        else await(FILLED + from, k), memcpy(private + at, fragment, step), post(DRAINED + from, k);
    }
}
static void pipeline(int from, size_t n) { fragments(from, n, memcpy); }
static void streamed(int from, size_t n) { fragments(from, n, bypass); }
static void cma(int from, size_t n) {
    if (from != me) cross(0, 0, n);
    meet();
}
/* The halves go by role, not by side, so that the data really changes cores on every leg. */
static size_t half(int from, size_t n) { return from == me ? n / 2 : 0; }
static void cma_split(int from, size_t n) { cross(from == me, half(from, n), n / 2), meet(); }
static void shared_split(int from, size_t n) { memcpy(shared[!from] + half(from, n), shared[from] + half(from, n), n / 2), meet(); }

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}
static void run(const char *name, void (*move)(int, size_t), size_t n, long iters) {
    double t[REPS];
    for (int r = 0; r < REPS; r++) {
        meet();
        double start = now();
        for (long i = 0; i < iters; i++) move(0, n), move(1, n);
        t[r] = (now() - start) / iters / 2 * 1e6;
    }
    qsort(t, REPS, sizeof *t, ascending);
    if (!me) printf("%s\t%zu\t%.4g\tus\n", name, n, t[REPS / 2]);
}
static void *share(size_t n) { return memset(mmap(0, n, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 0, n); }

int main(int argc, char **argv) {
    counter = share((RINGS + 2 * SLOTS + 1) * sizeof *counter), staging = share(2 * FRAGMENTS * FRAGMENT);
    shared[0] = share(MAX), shared[1] = share(MAX), private = aligned_alloc(4096, MAX);
    me = (peer = fork()) == 0;
    if (me) peer = getppid();
    memset(private, 1, MAX);
    cpu_set_t set;
    int cpu = -1;
    sched_getaffinity(0, sizeof set, &set);
    for (int found = 0; found <= me && cpu < CPU_SETSIZE - 1;) found += CPU_ISSET(++cpu, &set) != 0;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
    for (char **name = argv + 1; name < argv + argc; name++) {
        if (!strcmp(*name, "line")) run(*name, line, 8, 10000);
        if (!strcmp(*name, "ring")) run(*name, ring, 8, 50000);
        const size_t sizes[] = {8 << 10, 32 << 10, 64 << 10, 1 << 20, MAX};
        for (const size_t *n = sizes; n < sizes + sizeof sizes / sizeof *sizes; n++) {
            long iters = 4 + (16 << 20) / *n;
            if (!strcmp(*name, "pipeline")) run(*name, pipeline, *n, iters);
            if (!strcmp(*name, "streamed")) run(*name, streamed, *n, iters);
            if (!strcmp(*name, "cma")) run(*name, cma, *n, iters);
            if (!strcmp(*name, "cma-split")) run(*name, cma_split, *n, iters);
            if (!strcmp(*name, "shared-split")) run(*name, shared_split, *n, iters);
        }
    }
    meet();
    if (!me) wait(0);
}
