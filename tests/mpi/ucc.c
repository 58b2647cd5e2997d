/* Drives what of libucc's interface Open MPI does not, with MPI as the out-of-band allgather. */
#include "check.h"
#include <mpi.h>
#include <ucc/api/ucc.h>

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
static void run(ucc_coll_req_h request) {
    OK(ucc_collective_post(request));
    while (ucc_collective_test(request) == UCC_INPROGRESS) ucc_context_progress(context);
    OK(ucc_collective_test(request));
}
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

int main(int count, char **arguments) {
    ucc_lib_config_h settings;
    ucc_context_config_h more;
    ucc_lib_h library;
    MPI_Init(&count, &arguments), MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ucc_oob_coll_t oob = {allgather, test, release, MPI_COMM_WORLD, ranks, me};
    OK(ucc_lib_config_read(NULL, NULL, &settings)), OK(ucc_init(&(ucc_lib_params_t){0}, settings, &library)), ucc_lib_config_release(settings);
    OK(ucc_context_config_read(library, NULL, &more));
    OK(ucc_context_create(library, &(ucc_context_params_t){UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob}, more, &context)), ucc_context_config_release(more);

    uint64_t listed[ranks];
    for (int rank = 0; rank < ranks; rank++) listed[rank] = ranks - 1 - rank;
    const ucc_ep_map_t maps[] = {{UCC_EP_MAP_FULL, ranks}, {UCC_EP_MAP_STRIDED, ranks, .strided = {ranks - 1, -1}},
        {UCC_EP_MAP_ARRAY, ranks, .array = {listed, 8}}, {UCC_EP_MAP_CB, ranks, .cb = {backwards, &ranks}}};
    for (int i = 0; i < 4; i++) try_out(form((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = maps[i]}), i > 0);
    bad_input(form((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_OOB, .oob = oob}));
    OK(ucc_context_destroy(context)), OK(ucc_finalize(library));
    if (me == 0) puts("ucc passed");
    return MPI_Finalize();
}
