/* Posts each kind of DC entry through libmlx5, in the order of tests/tests/queues.rs, and checks the data. */
#include "loop.h"

static struct ibv_qp *target;
static struct ibv_qp_ex *sender;
static int received;

static void begin(int signalled) {
    ibv_wr_start(sender);
    sender->wr_flags = signalled ? IBV_SEND_SIGNALED : 0;
}

/* Gives the entry its address and its data, inline if it has no offset. */
static void end(int offset, int length) {
    static char text[128];
    memset(text, 'a' + length % 26, sizeof text);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(sender), ah, target->qp_num, KEY);
    if (offset < 0)
        ibv_wr_set_inline_data(sender, text, length);
    else
        ibv_wr_set_sge(sender, mr->lkey, (uintptr_t)BASE + offset, length);
    CHECK(!ibv_wr_complete(sender));
    for (long spins = 0; sender->wr_flags; spins++) {
        struct ibv_wc done;
        CHECK(spins < 4000000000);
        if (ibv_poll_cq(cq, 1, &done) < 1) continue;
        CHECK(done.status == IBV_WC_SUCCESS);
        if (done.opcode != IBV_WC_RECV) return;
        char *arrived = BASE + 8192 + 512 * done.wr_id;
        for (unsigned place = 0; place < done.byte_len; place++)
            CHECK(arrived[place] == (done.byte_len == 300 ? BASE[place] : (char)('a' + done.byte_len % 26)));
        received++;
    }
}

int main(void) {
    open_card();
    struct ibv_qp_init_attr_ex wanted = {.send_cq = cq, .recv_cq = cq, .srq = stocked_queue(400),
                                         .qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    struct mlx5dv_qp_init_attr extra = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = KEY}};
    CHECK(target = mlx5dv_create_qp(pd->context, &wanted, &extra));
    start(target, 0, IBV_QP_ACCESS_FLAGS, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER, -1);

    wanted.srq = NULL;
    wanted.cap = (struct ibv_qp_cap){.max_send_wr = 16, .max_send_sge = 1, .max_inline_data = 128};
    wanted.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    wanted.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                            IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
    extra.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCI};
    struct ibv_qp *initiator = mlx5dv_create_qp(pd->context, &wanted, &extra);
    CHECK(initiator && (sender = ibv_qp_to_qp_ex(initiator)));
    start(initiator, 0, 0, IBV_QP_AV | IBV_QP_PATH_MTU, RETRIES);

    uint64_t far = (uintptr_t)BASE, *words = (uint64_t *)BASE;
    for (int place = 0; place < 700; place++) BASE[place % 300] = BASE[3000 + place] = 1 + place % 101;
    for (uint64_t round = 0; round < 40; round++) {
        int lengths[] = {0, 1, 8, 12, 13, 44, 45, 100 + round % 29};
        for (int place = 0; place < 8; place++) begin(place % 2), ibv_wr_send(sender), end(-1, lengths[place]);
        begin(1), ibv_wr_send(sender), end(0, 300);
        begin(0), ibv_wr_rdma_write(sender, mr->rkey, far + 1024), end(-1, 24);
        begin(0), ibv_wr_rdma_write(sender, 0, 0), end(-1, 0);
        begin(1), ibv_wr_rdma_write(sender, mr->rkey, far + 2048), end(3000, 700);
        begin(1), ibv_wr_rdma_read(sender, mr->rkey, far + 1024), end(4096, 24);
        begin(1), ibv_wr_atomic_fetch_add(sender, mr->rkey, far + 512, 3), end(520, 8);
        CHECK(!memcmp(BASE + 2048, BASE + 3000, 700) && strspn(BASE + 4096, "y") == 24 && words[65] == 4 * round);
        begin(1), sender->wr_flags |= IBV_SEND_FENCE;
        ibv_wr_atomic_cmp_swp(sender, mr->rkey, far + 512, 4 * round + 3, 4 * round + 4), end(520, 8);
        CHECK(words[65] == 4 * round + 3 && words[64] == 4 * round + 4);
    }
    printf("%d messages arrived whole\n", received);
    return 0;
}
