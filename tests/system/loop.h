/* Queues that talk to themselves through the vendor's libraries, as in tests/src/queues.rs. */
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define BASE ((char *)0x10000000)
#define KEY 0x1234
#define CHECK(holds) \
    if (!(holds)) fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #holds), exit(1)

static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_ah *ah;
static struct ibv_ah_attr path = {.dlid = 1, .port_num = 1, .grh.hop_limit = 255};

static void open_card(void) {
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list && list[0]);
    struct ibv_context *context = ibv_open_device(list[0]);
    CHECK(context && (pd = ibv_alloc_pd(context)));
    CHECK(mmap(BASE, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == BASE);
    CHECK(mr = ibv_reg_mr(pd, BASE, 1 << 20, 15));
    CHECK((cq = ibv_create_cq(context, 1024, NULL, NULL, 0)) && (ah = ibv_create_ah(pd, &path)));
}

/* Takes a queue pair through as many states as it is given masks. */
static void start(struct ibv_qp *qp, unsigned peer, int init, int receiving, int sending) {
    struct ibv_qp_attr wanted = {.port_num = 1, .qkey = KEY, .qp_access_flags = 14, .path_mtu = IBV_MTU_4096,
                                 .ah_attr = path, .dest_qp_num = peer, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
                                 .timeout = 16, .retry_cnt = 7, .rnr_retry = 6};
    int masks[] = {init | IBV_QP_PORT | IBV_QP_PKEY_INDEX, receiving, sending};
    for (int step = 0; step < 3 && masks[step] >= 0; step++) {
        wanted.qp_state = IBV_QPS_INIT + step;
        CHECK(!ibv_modify_qp(qp, &wanted, IBV_QP_STATE | masks[step]));
    }
}

#define RETRIES (IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)

static struct ibv_srq *stocked_queue(int receives) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1024, .max_sge = 1}});
    CHECK(srq);
    for (int slot = 0; slot < receives; slot++) {
        struct ibv_sge buffer = {(uintptr_t)BASE + 8192 + 512 * slot, 512, mr->lkey};
        struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &buffer, .num_sge = 1}, *refused;
        CHECK(!ibv_post_srq_recv(srq, &request, &refused));
    }
    return srq;
}
