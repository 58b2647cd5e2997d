/* Sets an indirect key through libmlx5, as tests/tests/queues.rs does, and reads through it. */
#include "loop.h"

static void finish(void) {
    struct ibv_wc done;
    for (long spins = 0; ibv_poll_cq(cq, 1, &done) < 1; spins++) CHECK(spins < 4000000000);
    CHECK(done.status == IBV_WC_SUCCESS);
}

int main(void) {
    open_card();
    CHECK(stocked_queue(0));
    struct ibv_qp_init_attr_ex wanted = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .pd = pd,
                                         .cap = {.max_send_wr = 16, .max_send_sge = 1, .max_inline_data = 256},
                                         .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                         .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
    struct mlx5dv_qp_init_attr extra = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                                        .send_ops_flags = MLX5DV_QP_EX_WITH_MR_INTERLEAVED};
    struct ibv_qp *qp = mlx5dv_create_qp(pd->context, &wanted, &extra);
    CHECK(qp);
    start(qp, qp->qp_num, IBV_QP_ACCESS_FLAGS,
          IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
          RETRIES);
    struct ibv_qp_ex *sender = ibv_qp_to_qp_ex(qp);
    struct mlx5dv_mkey *key = mlx5dv_create_mkey(&(struct mlx5dv_mkey_init_attr){
        .pd = pd, .create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, .max_entries = 9});
    CHECK(key);
    struct mlx5dv_mr_interleaved rows[8];
    for (int row = 0; row < 8; row++) {
        rows[row] = (struct mlx5dv_mr_interleaved){(uintptr_t)BASE + 100 * row, 5, 0, mr->lkey};
        for (int at = 0; at < 15; at++) BASE[100 * row + at] = 16 * row + at;
    }
    for (int count = 1; count <= 8; count++) {
        ibv_wr_start(sender);
        sender->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
        mlx5dv_wr_mr_interleaved(mlx5dv_qp_ex_from_ibv_qp_ex(sender), key, 0, 3, count, rows);
        CHECK(!ibv_wr_complete(sender));
        finish();
        ibv_wr_start(sender);
        sender->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(sender, mr->rkey, (uintptr_t)BASE + 2048);
        ibv_wr_set_sge(sender, key->lkey, 0, 15 * count);
        CHECK(!ibv_wr_complete(sender));
        finish();
        for (int at = 0; at < 15 * count; at++) CHECK(BASE[2048 + at] == at / 5 % count * 16 + at / 5 / count * 5 + at % 5);
    }
    puts("8 keys read rightly");
    return 0;
}
