/* Drives what of libucc's interface Open MPI does not, with MPI as the out-of-band allgather.
   usage: ucc [order|teams|timeout|lists|refusals|mismatch|stall|offload] */
#include "check.h"
#include <mpi.h>
#include <sys/mman.h>
#include <ucc/api/ucc.h>
#include <unistd.h>

#define OK(call) CHECK((call) == UCC_OK)
static ucc_context_h context;
static int me, ranks, calls;

static ucc_status_t allgather(void *own, void *all, size_t size, void *among, void **request) {
    return MPI_Iallgather(own, size, MPI_BYTE, all, size, MPI_BYTE, among, *request = malloc(sizeof(MPI_Request))) ? UCC_ERR_NO_MESSAGE : UCC_OK;
}
static ucc_status_t test(void *request) {
    int has_ended;
    return MPI_Test(request, &has_ended, MPI_STATUS_IGNORE), has_ended ? UCC_OK : UCC_INPROGRESS;
}
static ucc_status_t release(void *request) { return free(request), UCC_OK; }
static uint64_t backwards(uint64_t rank, void *last) { return *(int *)last - 1 - rank; }
static void called(void *count, ucc_status_t status) { OK(status), ++*(int *)count; }

static ucc_team_h form(ucc_team_params_t params) {
    ucc_team_h team;
    ucc_status_t status;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) ucc_context_progress(context);
    return OK(status), team;
}
static ucc_status_t await(ucc_coll_req_h request) {
    while (ucc_collective_test(request) == UCC_INPROGRESS) ucc_context_progress(context);
    return ucc_collective_test(request);
}
static void run(ucc_coll_req_h request) { OK(ucc_collective_post(request)), OK(await(request)); }
#define INTS(buffer, count) {.info = {buffer, count, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST}}

/* The team's ranks must be those of the world, or else their reverse. */
static void try_out(ucc_team_h team, int is_reversed) {
    int all[ranks], sum;
    ucc_coll_req_h request;
    OK(ucc_collective_init(&(ucc_coll_args_t){0, UCC_COLL_TYPE_ALLGATHER, INTS(&me, 1), INTS(all, ranks)}, &request, team));
    run(request), OK(ucc_collective_finalize(request));
    for (int rank = 0; rank < ranks; rank++) CHECK(all[rank] == (is_reversed ? ranks - 1 - rank : rank));
    OK(ucc_collective_init(&(ucc_coll_args_t){UCC_COLL_ARGS_FIELD_FLAGS | UCC_COLL_ARGS_FIELD_CB, UCC_COLL_TYPE_ALLREDUCE, .dst = INTS(&sum, 1), .op = UCC_OP_SUM,
        .flags = UCC_COLL_ARGS_FLAG_IN_PLACE | UCC_COLL_ARGS_FLAG_PERSISTENT, .cb = {called, &calls}}, &request, team));
    for (int round = calls = 0; round < 5; round++) sum = round, run(request), CHECK(sum == round * ranks && calls == round + 1);
    OK(ucc_collective_finalize(request)), OK(ucc_team_destroy(team));
}

static void bad_input(ucc_team_h team) {
    ucc_coll_req_h request;
    ucc_team_h other;
    int twice[] = {me, me};
    const struct { ucc_coll_args_t args; ucc_status_t status; } cases[] = {
        {{0, 3}, UCC_ERR_INVALID_PARAM},
        {{0, UCC_COLL_TYPE_BCAST, INTS(NULL, 1)}, UCC_ERR_INVALID_PARAM},
        {{0, UCC_COLL_TYPE_BCAST, INTS(&me, 1), .root = ranks}, UCC_ERR_INVALID_PARAM},
        {{0, UCC_COLL_TYPE_ALLGATHERV, INTS(&me, 1), {.info_v = {twice, NULL, NULL, UCC_DT_INT32}}}, UCC_ERR_INVALID_PARAM},
        {{0, UCC_COLL_TYPE_BCAST, {.info = {&me, 1, 8000}}}, UCC_ERR_NOT_SUPPORTED},
        {{0, UCC_COLL_TYPE_BCAST, {.info = {&me, 1, UCC_DT_INT32, UCC_MEMORY_TYPE_CUDA}}}, UCC_ERR_NOT_SUPPORTED},
        {{0, UCC_COLL_TYPE_ALLREDUCE, INTS(&me, 1), INTS(twice, 1), UCC_OP_MAXLOC}, UCC_ERR_NOT_SUPPORTED},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) CHECK(ucc_collective_init((void *)&cases[i].args, &request, team) == cases[i].status);
    CHECK(ucc_collective_init(NULL, &request, team) == UCC_ERR_INVALID_PARAM && ucc_collective_post(NULL) == UCC_ERR_INVALID_PARAM);
    CHECK(ucc_team_create_post(&context, 1, &(ucc_team_params_t){0}, &other) == UCC_ERR_INVALID_PARAM);
    CHECK(ucc_team_create_post(&context, 1, &(ucc_team_params_t){UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = {UCC_EP_MAP_ARRAY, 2, .array = {twice, 4}}}, &other) == UCC_ERR_INVALID_PARAM);
    CHECK(ucc_ee_create(team, &(ucc_ee_params_t){0}, (ucc_ee_h *)&other) == UCC_ERR_NOT_SUPPORTED);
    try_out(team, 0);
}

enum { UNSAID = -1 };
/* A team of all ranks. */
static ucc_team_h whole(int ordering, uint64_t id) {
    uint64_t mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ID | (ordering == UNSAID ? 0 : UCC_TEAM_PARAM_FIELD_ORDERING);
    return form((ucc_team_params_t){mask, .ordering = ordering, .ep_map = {UCC_EP_MAP_FULL, ranks}, .id = id});
}
static ucc_coll_args_t sum_of(int *values, size_t count) {
    return (ucc_coll_args_t){UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_ALLREDUCE, .dst = INTS(values, count), .op = UCC_OP_SUM,
        .flags = UCC_COLL_ARGS_FLAG_IN_PLACE | UCC_COLL_ARGS_FLAG_PERSISTENT};
}
static ucc_coll_req_h init(ucc_team_h team, ucc_coll_args_t args) {
    ucc_coll_req_h request;
    return OK(ucc_collective_init(&args, &request, team)), request;
}
static ucc_coll_req_h start(ucc_team_h team, ucc_coll_args_t args) {
    ucc_coll_req_h request;
    return OK(ucc_collective_init_and_post(&args, &request, team)), request;
}
static ucc_status_t finish(ucc_coll_req_h request) {
    ucc_status_t status = await(request);
    return OK(ucc_collective_finalize(request)), status;
}
static void meet(ucc_team_h team) { OK(finish(start(team, (ucc_coll_args_t){0, UCC_COLL_TYPE_BARRIER}))); }

/* Each rank has an order of its own wherever the team's ordering, or a tag, allows that. */
static void order(void) {
    enum { CALLS = 20 };
    const struct { int ordering, is_tagged, inits_freely, posts_freely; } cases[] = {
        {UNSAID, 0, 0, 1}, {UCC_COLLECTIVE_INIT_ORDERED, 0, 0, 1}, {UCC_COLLECTIVE_POST_UNORDERED, 0, 0, 1},
        {UCC_COLLECTIVE_POST_ORDERED, 0, 1, 0}, {UCC_COLLECTIVE_INIT_UNORDERED, 0, 1, 0},
        {UCC_COLLECTIVE_INIT_AND_POST_UNORDERED, 1, 1, 1}, {UNSAID, 1, 1, 1}, {UCC_COLLECTIVE_POST_ORDERED, 1, 1, 1},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        ucc_team_h team = whole(cases[i].ordering, 1);
        ucc_coll_req_h requests[CALLS];
        int values[CALLS];
        for (int turn = 0; turn < CALLS; turn++) {
            int call = (turn + 3 * me * cases[i].inits_freely) % CALLS;
            ucc_coll_args_t args = sum_of(values + call, 1);
            if (cases[i].is_tagged) args.mask |= UCC_COLL_ARGS_FIELD_TAG, args.tag = call;
            requests[call] = init(team, args);
        }
        for (int round = 1; round < 4; round++) {
            for (int call = 0; call < CALLS; call++) values[call] = round * call;
            for (int turn = 0; turn < CALLS; turn++) OK(ucc_collective_post(requests[(turn + 7 * me * cases[i].posts_freely) % CALLS]));
            meet(team);
            for (int call = 0; call < CALLS; call++) OK(await(requests[call])), CHECK(values[call] == round * call * ranks);
        }
        for (int call = 0; call < CALLS; call++) OK(ucc_collective_finalize(requests[call]));
        OK(ucc_team_destroy(team));
    }
}

static void teams(void) {
    enum { TEAMS = 50, LONG = 100000 };
    /* Each rank makes them, and destroys them, in an order of its own. */
    ucc_team_h made[TEAMS];
    for (int turn = 0; turn < TEAMS; turn++) made[(turn + 5 * me) % TEAMS] = whole(UCC_COLLECTIVE_POST_ORDERED, (turn + 5 * me) % TEAMS);
    for (int id = 0; id < TEAMS; id++) {
        int value = id;
        OK(finish(start(made[id], sum_of(&value, 1)))), CHECK(value == id * ranks);
    }
    for (int turn = 0; turn < TEAMS; turn++) OK(ucc_team_destroy(made[(turn + 9 * me) % TEAMS]));

    /* One id is used again and again, with the earlier teams' collectives in flight, while rank 0 stays away. */
    ucc_coll_req_h requests[8];
    int *values = malloc(8 * LONG * sizeof(int));
    if (me == 0) MPI_Barrier(MPI_COMM_WORLD);
    for (int turn = 0; turn < 8; turn++) {
        OK(ucc_team_destroy(whole(UCC_COLLECTIVE_POST_ORDERED, 3)));
        ucc_team_h team = whole(turn % 4 ? UNSAID : UCC_COLLECTIVE_POST_ORDERED, 3);
        for (int i = 0; i < LONG; i++) values[turn * LONG + i] = turn + i;
        requests[turn] = start(team, sum_of(values + turn * LONG, turn % 2 ? LONG : 1));
        OK(ucc_team_destroy(team));
    }
    if (me != 0) MPI_Barrier(MPI_COMM_WORLD);
    for (int turn = 0; turn < 8; turn++) {
        OK(finish(requests[turn]));
        for (int i = 0; i < (turn % 2 ? LONG : 1); i++) CHECK(values[turn * LONG + i] == (turn + i) * ranks);
    }
}

static ucc_coll_args_t within(double seconds, ucc_coll_args_t args) {
    args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT, args.timeout = seconds;
    return args;
}

/* Rank 0 times out, and unmaps its buffer, before the others make their calls. */
static void timeout(void) {
    const size_t counts[] = {1, 1 << 20};
    for (int i = 0; i < 4; i++) {
        ucc_team_h team = whole(i / 2 ? UNSAID : UCC_COLLECTIVE_POST_ORDERED, i);
        size_t count = counts[i % 2];
        int *values = mmap(NULL, count * sizeof(int), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (size_t at = 0; at < count; at++) values[at] = at;
        if (me == 0) CHECK(finish(start(team, within(0.05, sum_of(values, count)))) == UCC_ERR_TIMED_OUT), munmap(values, count * sizeof(int));
        MPI_Barrier(MPI_COMM_WORLD);
        if (me != 0) {
            OK(finish(start(team, within(600, sum_of(values, count)))));
            for (size_t at = 0; at < count; at++) CHECK(values[at] == (int)at * ranks);
            MPI_Send(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        }
        for (int heard = 1, has_come; me == 0 && heard < ranks; heard += has_come) {
            ucc_context_progress(context), MPI_Iprobe(heard, 0, MPI_COMM_WORLD, &has_come, MPI_STATUS_IGNORE);
            if (has_come) MPI_Recv(NULL, 0, MPI_BYTE, heard, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        meet(team), OK(ucc_team_destroy(team));
    }
}

/* The last block is 2 GiB into the buffer, and the gap before it cannot be touched. */
static void lists(void) {
    const size_t far = 1ul << 31;
    ucc_team_h team = whole(UNSAID, 0);
    char own = 'a' + me, *all = mmap(NULL, far + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(!mprotect(all, 4096, PROT_READ | PROT_WRITE) && !mprotect(all + far, 4096, PROT_READ | PROT_WRITE));
    uint32_t counts[ranks], places[ranks];
    for (int rank = 0; rank < ranks; rank++) counts[rank] = 1, places[rank] = rank == ranks - 1 ? far : 2 * rank;
    ucc_coll_args_t args = {0, UCC_COLL_TYPE_ALLGATHERV, {.info = {&own, 1, UCC_DT_UINT8}}, {.info_v = {all, (void *)counts, (void *)places, UCC_DT_UINT8}}};
    for (int is_timed = 0; is_timed < 2; is_timed++, own++) {
        OK(finish(start(team, is_timed ? within(600, args) : args)));
        for (int rank = 0; rank < ranks; rank++) CHECK(all[places[rank]] == 'a' + rank + is_timed && all[places[rank] + 1] == 0);
    }
    OK(ucc_team_destroy(team));
}

static void refusals(ucc_lib_config_h settings, ucc_lib_h library, ucc_context_config_h more, ucc_oob_coll_t oob) {
    const ucc_lib_params_t libraries[] = {{UCC_LIB_PARAM_FIELD_SYNC_TYPE, .sync_type = UCC_SYNC_COLLECTIVES},
        {UCC_LIB_PARAM_FIELD_REDUCTION_TYPES, .reduction_types = 1 << UCC_OP_MAXLOC}, {UCC_LIB_PARAM_FIELD_COLL_TYPES, .coll_types = 1 << 20}, {1 << 20}};
    for (int i = 0; i < 4; i++) CHECK(ucc_init(libraries + i, settings, &(ucc_lib_h){0}) == UCC_ERR_NOT_SUPPORTED);
    CHECK(ucc_lib_config_read(NULL, "/dev/null", &settings) == UCC_ERR_NOT_SUPPORTED);
    ucc_context_params_t synchronous = {UCC_CONTEXT_PARAM_FIELD_OOB | UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE, .sync_type = UCC_SYNC_COLLECTIVES, .oob = oob};
    CHECK(ucc_context_create(library, &synchronous, more, &(ucc_context_h){0}) == UCC_ERR_NOT_SUPPORTED);

    const struct { ucc_team_params_t params; ucc_status_t status; } teams[] = {
        {{UCC_TEAM_PARAM_FIELD_SYNC_TYPE, .sync_type = UCC_SYNC_COLLECTIVES}, UCC_ERR_NOT_SUPPORTED},
        {{UCC_TEAM_PARAM_FIELD_EP, .ep = me + 1}, UCC_ERR_NOT_SUPPORTED},
        {{UCC_TEAM_PARAM_FIELD_FLAGS, .flags = 2}, UCC_ERR_NOT_SUPPORTED},
        {{UCC_TEAM_PARAM_FIELD_TEAM_SIZE, .team_size = ranks + 1}, UCC_ERR_INVALID_PARAM},
        {{UCC_TEAM_PARAM_FIELD_ORDERING, .ordering = 6}, UCC_ERR_INVALID_PARAM},
    };
    for (size_t i = 0; i < sizeof teams / sizeof *teams; i++) {
        ucc_team_params_t params = teams[i].params;
        params.mask |= UCC_TEAM_PARAM_FIELD_EP_MAP, params.ep_map = (ucc_ep_map_t){UCC_EP_MAP_FULL, ranks};
        CHECK(ucc_team_create_post(&context, 1, &params, &(ucc_team_h){0}) == teams[i].status);
    }

    ucc_team_h team = whole(UNSAID, 0);
    ucc_coll_args_t calls[] = {{UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH, UCC_COLL_TYPE_BARRIER}, {UCC_COLL_ARGS_FIELD_ACTIVE_SET, UCC_COLL_TYPE_BARRIER},
        {UCC_COLL_ARGS_FIELD_FLAGS, UCC_COLL_TYPE_BARRIER, .flags = UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL}};
    for (int i = 0; i < 3; i++) CHECK(ucc_collective_init(calls + i, &(ucc_coll_req_h){0}, team) == UCC_ERR_NOT_SUPPORTED);
    ucc_coll_args_t two_types = {0, UCC_COLL_TYPE_ALLREDUCE, INTS(&me, 1), {.info = {&(float){0}, 1, UCC_DT_FLOAT32}}, UCC_OP_SUM};
    CHECK(ucc_collective_init(&two_types, &(ucc_coll_req_h){0}, team) == UCC_ERR_INVALID_PARAM);
    meet(team), OK(ucc_team_destroy(team));
}

static void mismatch(void) {
    for (int is_ordered = 0; is_ordered < 2; is_ordered++) {
        ucc_team_h team = whole(is_ordered ? UCC_COLLECTIVE_POST_ORDERED : UNSAID, is_ordered);
        for (int differs = 0; differs < 3; differs++) {
            int value = 1;
            ucc_coll_args_t args = sum_of(&value, 1);
            if (me == 1 && differs == 0) args.op = UCC_OP_MAX;
            if (me == 1 && differs > 0) args.dst.info.datatype = differs == 1 ? UCC_DT_FLOAT32 : UCC_DT_UINT32;
            CHECK(finish(start(team, args)) == UCC_ERR_INVALID_PARAM);
        }
        /* Data that is only moved may have any type. */
        int value = me ? 0 : 77;
        ucc_coll_args_t args = {0, UCC_COLL_TYPE_BCAST, {.info = {&value, me ? 4 : 1, me ? UCC_DT_UINT8 : UCC_DT_INT32}}};
        OK(finish(start(team, args))), CHECK(value == 77);
        OK(ucc_team_destroy(team));
    }
}

static void await_log(const char *text) {
    for (int tries = 0;; tries++, usleep(10000)) {
        char log[4096] = "";
        FILE *file = fopen(getenv("SINEW_LOG_FILE"), "r");
        if (file) log[fread(log, 1, sizeof log - 1, file)] = 0, fclose(file);
        if (strstr(log, text)) return;
        CHECK(tries < 2000);
    }
}

/* Rank 1 makes each call only once rank 0 has complained. */
static void stall(void) {
    if (me == 1) await_log("for rank 1 to take part in making a team of 2");
    ucc_team_h team = whole(UCC_COLLECTIVE_POST_ORDERED, 0);
    meet(team);
    if (me == 1) await_log("for rank 1 in allreduce (shm direct)");
    OK(finish(start(team, sum_of(&(int){0}, 1)))), OK(ucc_team_destroy(team));
}

/* Each rank is a node. Two teams' first calls, which set multicast up, are in flight together. */
static void offload(void) {
    ucc_team_h made[] = {whole(UCC_COLLECTIVE_POST_ORDERED, 0), whole(UCC_COLLECTIVE_POST_ORDERED, 1)};
    ucc_coll_req_h requests[2];
    int all[2][ranks];
    for (int turn = 0; turn < 2; turn++) {
        int i = (turn + me) % 2;
        requests[i] = start(made[i], (ucc_coll_args_t){0, UCC_COLL_TYPE_ALLGATHER, INTS(&me, 1), INTS(all[i], ranks)});
    }
    for (int i = 0; i < 2; i++) {
        OK(finish(requests[i])), meet(made[i]), OK(ucc_team_destroy(made[i]));
        for (int rank = 0; rank < ranks; rank++) CHECK(all[i][rank] == rank);
    }
}

static void makes_teams_in_each_way(ucc_oob_coll_t oob) {
    uint64_t listed[ranks];
    for (int rank = 0; rank < ranks; rank++) listed[rank] = ranks - 1 - rank;
    const ucc_ep_map_t maps[] = {{UCC_EP_MAP_FULL, ranks}, {UCC_EP_MAP_STRIDED, ranks, .strided = {ranks - 1, -1}},
        {UCC_EP_MAP_ARRAY, ranks, .array = {listed, 8}}, {UCC_EP_MAP_CB, ranks, .cb = {backwards, &ranks}}};
    for (int i = 0; i < 4; i++) try_out(form((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = maps[i]}), i > 0);
    bad_input(form((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_OOB, .oob = oob}));
}

int main(int count, char **arguments) {
    ucc_lib_config_h settings;
    ucc_context_config_h more;
    ucc_lib_h library;
    MPI_Init(&count, &arguments), MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const char *name = count > 1 ? arguments[1] : "";
    if (!strcmp(name, "offload")) setenv("SINEW_NODE", (char[]){'0' + me, 0}, 1);
    ucc_oob_coll_t oob = {allgather, test, release, MPI_COMM_WORLD, ranks, me};
    OK(ucc_lib_config_read(NULL, NULL, &settings)), OK(ucc_init(&(ucc_lib_params_t){0}, settings, &library));
    OK(ucc_context_config_read(library, NULL, &more));
    OK(ucc_context_create(library, &(ucc_context_params_t){UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob}, more, &context));

    if (!strcmp(name, "order")) order();
    else if (!strcmp(name, "teams")) teams();
    else if (!strcmp(name, "timeout")) timeout();
    else if (!strcmp(name, "lists")) lists();
    else if (!strcmp(name, "refusals")) refusals(settings, library, more, oob);
    else if (!strcmp(name, "mismatch")) mismatch();
    else if (!strcmp(name, "stall")) stall();
    else if (!strcmp(name, "offload")) offload();
    else CHECK(count == 1), makes_teams_in_each_way(oob);

    /* The context goes while a team is being set up, and before that team. */
    ucc_team_h last = whole(UCC_COLLECTIVE_POST_ORDERED, 99);
    if (me == 0) start(last, (ucc_coll_args_t){0, UCC_COLL_TYPE_BARRIER}), ucc_context_progress(context);
    ucc_context_config_release(more), ucc_lib_config_release(settings);
    OK(ucc_context_destroy(context)), OK(ucc_team_destroy(last)), OK(ucc_finalize(library));
    if (me == 0) puts("ucc passed");
    return MPI_Finalize();
}
