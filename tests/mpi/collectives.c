/* Every collective, blocking and not, in place and not, with types that ranks describe differently.
 * Each argument names a part. Rank 0 prints how many of its calls Sinew should have run. */
#include "check.h"
#include <complex.h>
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>

enum { MOST = 8, GAP = -7 };
static int rank, ranks, expected;
static __thread MPI_Comm comm;
static __thread int is_blocking = 1;
static MPI_Datatype spaced, swapped;

/* Makes a call in the form that is on turn. */
#define CALL(blocking, other, ...) do { \
    MPI_Request request; \
    __atomic_add_fetch(&expected, 1, __ATOMIC_RELAXED); \
    if (is_blocking) CHECK(!MPI_##blocking(__VA_ARGS__, comm)); \
    else CHECK(!MPI_##other(__VA_ARGS__, comm, &request) && !MPI_Wait(&request, MPI_STATUS_IGNORE)); \
} while (0)

/* A buffer of ints, as one rank lays them out: dense, with a gap after each, or in pairs that are swapped. */
typedef struct { int *base, shape, each; MPI_Datatype type; } buffer;
static buffer make(int shape, int ints) {
    buffer made = {malloc((2 * ints + 2) * sizeof(int)), shape, shape == 2 ? 2 : 1, (MPI_Datatype[]){MPI_INT, spaced, swapped}[shape]};
    for (int i = 0; i < 2 * ints + 2; i++) made.base[i] = GAP;
    return made;
}
static int *at(buffer of, int i) { return of.base + (of.shape == 1 ? 2 * i : of.shape == 2 ? i ^ 1 : i); }
static int value(int from, int to, int i) { return from * 1000003 + to * 10007 + i; }
static void put(buffer in, int first, int n, int from, int to) { for (int i = 0; i < n; i++) *at(in, first + i) = value(from, to, i); }
static void has(buffer in, int first, int n, int from, int to) {
    for (int i = 0; i < n; i++) CHECK(*at(in, first + i) == value(from, to, i) && (in.shape != 1 || at(in, first + i)[1] == GAP));
}

/* Listed blocks lie in reverse order, before the address that is passed. */
static void move(int n, int turn, int in_place) {
    int me, size, counts[2][MOST], places[2][MOST], bytes[2][MOST];
    MPI_Comm_rank(comm, &me), MPI_Comm_size(comm, &size);
    int root = turn % size, is_root = me == root;
    for (int kind = 0; kind < 10; kind++) {
        buffer out = make((me + turn) % 3, n * size), in = make((me + turn / 3) % 3, n * size);
        int is_listed = (kind % 2 == 0 && kind > 0) || kind == 9, sent = n / out.each, room = n / in.each;
        MPI_Datatype types[2][MOST];
#define FIRST(r) (is_listed ? (size - 1 - (r)) * n : (r) * n)
        for (int side = 0; side < 2; side++)
            for (int r = 0; r < size; r++) {
                buffer it = side ? in : out;
                counts[side][r] = n / it.each, places[side][r] = (FIRST(r) - n) / it.each, types[side][r] = it.type;
                bytes[side][r] = FIRST(r) * sizeof(int) * (it.shape == 1 ? 2 : 1);
            }
        void *from = is_listed ? out.base + n * (out.shape == 1 ? 2 : 1) : out.base, *to = is_listed ? in.base + n * (in.shape == 1 ? 2 : 1) : in.base;
        if (kind == 0) {
            if (is_root) put(in, 0, n, root, 0);
            CALL(Bcast, Ibcast, in.base, room, in.type, root);
            has(in, 0, n, root, 0);
        } else if (kind <= 4) {
            int gets = kind > 2 || is_root, stays = in_place && gets;
            stays ? put(in, FIRST(me), n, me, 0) : put(out, 0, n, me, 0);
            void *own = stays ? MPI_IN_PLACE : out.base;
            if (kind == 1) CALL(Gather, Igather, own, sent, out.type, gets ? to : NULL, room, in.type, root);
            if (kind == 2) CALL(Gatherv, Igatherv, own, sent, out.type, to, gets ? counts[1] : NULL, gets ? places[1] : NULL, in.type, root);
            if (kind == 3) CALL(Allgather, Iallgather, own, sent, out.type, to, room, in.type);
            if (kind == 4) CALL(Allgatherv, Iallgatherv, own, sent, out.type, to, counts[1], places[1], in.type);
            for (int r = 0; r < size && gets; r++) has(in, FIRST(r), n, r, 0);
        } else if (kind <= 6) {
            for (int r = 0; r < size; r++) put(out, FIRST(r), n, me, r);
            void *own = in_place && is_root ? MPI_IN_PLACE : in.base;
            if (kind == 5) CALL(Scatter, Iscatter, from, sent, out.type, own, room, in.type, root);
            if (kind == 6) CALL(Scatterv, Iscatterv, from, counts[0], places[0], out.type, own, room, in.type, root);
            own == MPI_IN_PLACE ? has(out, FIRST(me), n, root, me) : has(in, 0, n, root, me);
        } else {
            for (int r = 0; r < size; r++) put(in_place ? in : out, FIRST(r), n, me, r);
            if (kind == 7) CALL(Alltoall, Ialltoall, in_place ? MPI_IN_PLACE : from, sent, out.type, to, room, in.type);
            if (kind == 8) CALL(Alltoallv, Ialltoallv, in_place ? MPI_IN_PLACE : from, counts[0], places[0], out.type, to, counts[1], places[1], in.type);
            if (kind == 9) CALL(Alltoallw, Ialltoallw, in_place ? MPI_IN_PLACE : out.base, counts[0], bytes[0], types[0], in.base, counts[1], bytes[1], types[1]);
            for (int r = 0; r < size; r++) has(in, FIRST(r), n, r, me);
        }
        free(out.base), free(in.base);
    }
}

static void reduce(int n, int turn, int in_place) {
    int me, size, counts[MOST];
    MPI_Comm_rank(comm, &me), MPI_Comm_size(comm, &size);
    for (int r = 0; r < size; r++) counts[r] = r == 1 ? 0 : n;
    long *out = malloc(n * size * sizeof(long)), *in = malloc(n * size * sizeof(long));
    for (int kind = 0; kind < 6; kind++) {
        int root = turn % size, stays = in_place && (kind > 0 || me == root), first = 0, last = size, length = n;
        for (int i = 0; i < n * size; i++) (stays ? in : out)[i] = (1L << me) + 1000L * i;
        void *from = stays ? MPI_IN_PLACE : out;
        if (kind == 0) { CALL(Reduce, Ireduce, from, me == root ? in : NULL, n, MPI_LONG, MPI_SUM, root); length *= me == root; }
        if (kind == 1) CALL(Allreduce, Iallreduce, from, in, n, MPI_LONG, MPI_SUM);
        if (kind == 2) { CALL(Reduce_scatter_block, Ireduce_scatter_block, from, in, n, MPI_LONG, MPI_SUM); first = me * n; }
        if (kind == 3) { CALL(Reduce_scatter, Ireduce_scatter, from, in, counts, MPI_LONG, MPI_SUM); first = (me - (me > 1)) * n, length = counts[me]; }
        if (kind == 4) { CALL(Scan, Iscan, from, in, n, MPI_LONG, MPI_SUM); last = me + 1; }
        if (kind == 5) { CALL(Exscan, Iexscan, from, in, n, MPI_LONG, MPI_SUM); last = me, length *= me > 0; }
        for (int i = 0; i < length; i++) CHECK(in[i] == (1L << last) - 1 + 1000L * (first + i) * last);
    }
    free(out), free(in);
}

static void barrier(void) { CHECK(!MPI_Barrier(comm)), __atomic_add_fetch(&expected, 1, __ATOMIC_RELAXED); }
static void every(int longest) {
    barrier();
    for (int n = 2, turn = 0; n <= longest; n *= 41)
        for (int form = 0; form < 12; form++, turn++) is_blocking = form & 1, move(n, turn / 4 + n, form & 2), reduce(n, turn, form & 2);
    is_blocking = 1;
}
static void forms(void) { every(140000); }

#define SUM(name, type) { type mine = rank + 1, sum; CALL(Allreduce, Iallreduce, &mine, &sum, 1, name, MPI_SUM); CHECK(sum == ranks * (ranks + 1) / 2); }
#define LEAST(name, type) { type mine = rank ? rank : -1, least; SUM(name, type); CALL(Allreduce, Iallreduce, &mine, &least, 1, name, MPI_MIN); CHECK(least == ((type)-1 < 0 ? -1 : 1)); }
static void first(void *from, void *to, int *n, MPI_Datatype *type) { memcpy(to, from, *n * sizeof(int)); }
static void types(void) {
    LEAST(MPI_SIGNED_CHAR, signed char) LEAST(MPI_UNSIGNED_CHAR, unsigned char) LEAST(MPI_SHORT, short) LEAST(MPI_UNSIGNED_SHORT, unsigned short)
    LEAST(MPI_INT, int) LEAST(MPI_UNSIGNED, unsigned) LEAST(MPI_LONG, long) LEAST(MPI_UNSIGNED_LONG, unsigned long)
    LEAST(MPI_LONG_LONG, long long) LEAST(MPI_UNSIGNED_LONG_LONG, unsigned long long) LEAST(MPI_FLOAT, float) LEAST(MPI_DOUBLE, double)
    LEAST(MPI_INT8_T, int8_t) LEAST(MPI_INT16_T, int16_t) LEAST(MPI_INT32_T, int32_t) LEAST(MPI_INT64_T, int64_t)
    LEAST(MPI_UINT8_T, uint8_t) LEAST(MPI_UINT16_T, uint16_t) LEAST(MPI_UINT32_T, uint32_t) LEAST(MPI_UINT64_T, uint64_t)
    LEAST(MPI_AINT, MPI_Aint) LEAST(MPI_OFFSET, MPI_Offset) LEAST(MPI_COUNT, MPI_Count)
    LEAST(MPI_INTEGER, int) LEAST(MPI_REAL, float) LEAST(MPI_DOUBLE_PRECISION, double) LEAST(MPI_REAL4, float) LEAST(MPI_REAL8, double)
    LEAST(MPI_INTEGER1, int8_t) LEAST(MPI_INTEGER2, int16_t) LEAST(MPI_INTEGER4, int32_t) LEAST(MPI_INTEGER8, int64_t)
    SUM(MPI_C_FLOAT_COMPLEX, float complex) SUM(MPI_C_DOUBLE_COMPLEX, double complex) SUM(MPI_COMPLEX, float complex) SUM(MPI_DOUBLE_COMPLEX, double complex)
    SUM(MPI_COMPLEX8, float complex) SUM(MPI_COMPLEX16, double complex) SUM(MPI_CXX_FLOAT_COMPLEX, float complex) SUM(MPI_CXX_DOUBLE_COMPLEX, double complex)
    const MPI_Op ops[] = {MPI_MAX, MPI_MIN, MPI_PROD, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
    for (int op = 0; op < 9; op++) {
        int mine[2] = {3 + 2 * rank, rank}, got[2], wanted[2] = {3, 0};
        CALL(Allreduce, Iallreduce, mine, got, 2, MPI_INT, ops[op]);
        for (int r = 1; r < ranks; r++) MPI_Reduce_local((int[]){3 + 2 * r, r}, wanted, 2, MPI_INT, ops[op]);
        CHECK(!memcmp(got, wanted, sizeof got));
    }
    /* These are the MPI's own. */
    struct { double value; int index; } place = {-rank, rank};
    long double wide = 1;
    int own = 5 + rank;
    MPI_Op ordered;
    MPI_Op_create(first, 0, &ordered);
    MPI_Allreduce(MPI_IN_PLACE, &place, 1, MPI_DOUBLE_INT, MPI_MINLOC, comm), MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, comm);
    MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT, ordered, comm), MPI_Op_free(&ordered);
    CHECK(place.index == ranks - 1 && wide == ranks && own == 5);
}

/* A freed communicator's handle comes round again, with other members. */
static void communicators(void) {
    for (int turn = 0; turn < 20; turn++) {
        MPI_Comm_split(MPI_COMM_WORLD, ranks > 2 && turn % 2 && rank == ranks - 1, turn % 3 ? rank : -rank, &comm);
        int size, before = expected;
        MPI_Comm_size(comm, &size);
        size > 1 ? every(2) : (void)MPI_Barrier(comm);
        if (size == 1) expected = before;
        MPI_Comm_free(&comm);
    }
    MPI_Comm half, between;
    int got = rank ? 0 : 9;
    MPI_Comm_split(MPI_COMM_WORLD, rank > 0, rank, &half), MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, !rank, 1, &between);
    CHECK(!MPI_Bcast(&got, 1, MPI_INT, rank ? 0 : MPI_ROOT, between) && got == 9);
    MPI_Comm_free(&between), MPI_Comm_free(&half);
}

/* Each side waits for one thing while its peer needs the other to advance. */
static void progress(void) {
    enum { LONG = 4 << 20, MANY = 2000 };
    unsigned char *data = filled(rank, LONG), *room = malloc(LONG);
    MPI_Request request, all[MANY];
    barrier();
    MPI_Ibcast(data, LONG, MPI_BYTE, 0, comm, &request), expected++;
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, comm, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, 0, comm);
    CHECK(holds(data, 0, LONG));

    if (rank == 0) MPI_Irecv(room, LONG, MPI_BYTE, 1, 1, comm, &request);
    if (rank == 1) MPI_Ssend(data, LONG, MPI_BYTE, 0, 1, comm);
    barrier();
    if (rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE), CHECK(holds(room, 0, LONG));

    /* Neither the type nor the communicator outlives the start of its calls. */
    static int got[MANY][2];
    MPI_Datatype brief;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm), barrier(), MPI_Type_dup(swapped, &brief);
    for (int i = 0; i < MANY; i++) got[i][0] = rank ? 0 : i, got[i][1] = 0, MPI_Ibcast(got[i], rank ? 1 : 2, rank ? brief : MPI_INT, 0, comm, all + i), expected++;
    MPI_Type_free(&brief), MPI_Comm_free(&comm);
    for (int done = 0, i; done < 5; done++) MPI_Waitany(MANY, all, &i, MPI_STATUS_IGNORE);
    MPI_Waitall(MANY, all, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MANY; i++) CHECK(got[i][rank > 0] == i);
}

static void *work(void *own) { return comm = *(MPI_Comm *)own, every(82), NULL; }
static void threads(void) {
    pthread_t all[3];
    MPI_Comm own[3];
    for (int i = 0; i < 3; i++) MPI_Comm_dup(MPI_COMM_WORLD, own + i);
    for (int i = 0; i < 3; i++) pthread_create(all + i, NULL, work, own + i);
    for (int i = 0; i < 3; i++) pthread_join(all[i], NULL), MPI_Comm_free(own + i);
}

/* Open MPI has no such function, so this finds Sinew's, which must work on any communicator. */
int MPI_Allgatherv_c(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *, const MPI_Aint *, MPI_Datatype, MPI_Comm) __attribute__((weak));
static int on_free(MPI_Comm freed, int key, void *value, void *unused) { return MPI_Barrier(freed); }
static void corners(void) {
    int words[4] = {rank, GAP, rank, GAP}, key, flag = 0;
    MPI_Aint address;
    MPI_Datatype one, absolute, real, pair;
    barrier(), MPI_Get_address(words, &address), MPI_Type_create_hindexed(1, (int[]){1}, &address, MPI_INT, &one);
    MPI_Type_create_resized(one, address, 2 * sizeof(int), &absolute), MPI_Type_commit(&absolute);
    CALL(Bcast, Ibcast, MPI_BOTTOM, 2, absolute, 1);
    CHECK(words[0] == 1 && words[1] == GAP && words[2] == 1);

    MPI_Count ones[MOST] = {1, 1, 1, 1, 1, 1, 1, 1};
    MPI_Aint steps[MOST] = {1, 0, 2, 3, 4, 5, 6, 7};
    int all[MOST];
    CHECK(!MPI_Allgatherv_c(&rank, 1, MPI_INT, all, ones, steps, MPI_INT, MPI_COMM_SELF) && all[1] == rank);
    CHECK(!MPI_Allgatherv_c(&rank, 1, MPI_INT, all, ones, steps, MPI_INT, comm) && all[0] == 1 && all[1] == 0), expected++;

    /* The inner type is predefined, and must not be freed. */
    float two[2] = {rank, rank};
    MPI_Request request;
    MPI_Type_create_f90_real(5, MPI_UNDEFINED, &real), MPI_Type_contiguous(2, real, &pair), MPI_Type_commit(&pair);
    MPI_Ibcast(two, 1, pair, 1, comm, &request), expected++;
    while (!flag) MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    CHECK(two[1] == 1), MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&one), MPI_Type_free(&absolute), MPI_Type_free(&pair);

    /* Ranks put a blocking call and a non-blocking one in different orders, which the MPIs allow. */
    int first = 1, second = 100;
    if (rank % 2) MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_SUM, comm);
    MPI_Iallreduce(MPI_IN_PLACE, &second, 1, MPI_INT, MPI_SUM, comm, &request);
    if (rank % 2 == 0) MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_SUM, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE), expected += 2;
    CHECK(first == ranks && second == 100 * ranks);

    /* A callback makes a collective call on what is being freed, and the next communicator has its handle. */
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &key, NULL);
    for (int turn = 0; turn < 6; turn++) {
        MPI_Comm_split(MPI_COMM_WORLD, 0, turn % 2 ? rank : -rank, &comm), MPI_Comm_set_attr(comm, key, NULL);
        if (turn % 3) every(2);
        MPI_Comm_free(&comm);
    }
    MPI_Comm_free_keyval(&key);
}

/* What the standard forbids and the MPIs let pass, and then what they refuse too. */
static void sloppy(void) {
    int counts[MOST], places[MOST], got[3 * MOST], mine = 10 + rank, class;
    for (int r = 0; r < ranks; r++) counts[r] = 3, places[r] = 3 * r, got[3 * r + 1] = GAP;
    CALL(Gatherv, Igatherv, &mine, 1, MPI_INT, got, counts, places, MPI_INT, 0);
    for (int r = 0; r < ranks && !rank; r++) CHECK(got[3 * r] == 10 + r && got[3 * r + 1] == GAP);
    for (int r = 0; r < ranks; r++) counts[r] = 1, places[r] = 0;
    CALL(Gatherv, Igatherv, &mine, 1, MPI_INT, got, counts, places, MPI_INT, 0);
    CHECK(rank || (got[0] >= 10 && got[0] < 10 + ranks));
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
#ifdef OPEN_MPI /* An MPICH may be built to check nothing. */
    MPI_Error_class(MPI_Bcast(got, 1, MPI_INT, ranks, comm), &class), CHECK(class == MPI_ERR_ROOT);
    MPI_Error_class(MPI_Allreduce(&mine, got, -1, MPI_INT, MPI_SUM, comm), &class), CHECK(class == MPI_ERR_COUNT);
#endif
    MPI_Error_class(MPI_Allreduce(counts, got, 1 + !rank, MPI_INT, MPI_SUM, comm), &class), CHECK(class == MPI_ERR_TRUNCATE), expected++;
    barrier();
}

int main(int count, char **words) {
    const struct { const char *name; void (*run)(void); } parts[] = {
        {"forms", forms}, {"types", types}, {"communicators", communicators}, {"progress", progress}, {"threads", threads}, {"sloppy", sloppy},
        {"corners", corners}};
    int level = MPI_THREAD_SINGLE, provided;
    for (int i = 1; i < count; i++) if (!strcmp(words[i], "threads")) level = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&count, &words, level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(provided >= level && ranks <= MOST);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced), MPI_Type_commit(&spaced);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped), MPI_Type_commit(&swapped);
    for (int i = 1; i < count; i++)
        for (size_t j = 0; j < sizeof parts / sizeof *parts; j++) {
            if (strcmp(words[i], parts[j].name)) continue;
            comm = MPI_COMM_WORLD, parts[j].run();
            if (rank == 0) printf("%s passed\n", words[i]), fflush(stdout);
        }
    if (rank == 0) printf("expected %d\n", expected);
    MPI_Type_free(&spaced), MPI_Type_free(&swapped);
    return MPI_Finalize();
}
