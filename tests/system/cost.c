/* Posts 8-byte sends and polls their completions through libmlx5, for tests/system/cost. */
#include "loop.h"
#include <sched.h>
#include <unistd.h>

__attribute__((noipa)) int counted_post(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    return ibv_post_send(qp, request, refused);
}

__attribute__((noipa)) int counted_poll(struct ibv_cq *queue, struct ibv_wc *done) {
    return ibv_poll_cq(queue, 1, done);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    int is_ud = !strcmp(arguments[1], "ud");
    open_card();
    struct ibv_qp_init_attr wanted = {.send_cq = cq, .recv_cq = cq, .qp_type = is_ud ? IBV_QPT_UD : IBV_QPT_RC,
                                      .cap = {.max_send_wr = 16, .max_send_sge = 3, .max_inline_data = 128}};
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted), *other;
    wanted.srq = stocked_queue(1000);
    CHECK(qp && (other = ibv_create_qp(pd, &wanted)));
    int peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    for (int side = 0; side < 2; side++)
        start(side ? qp : other, (side ? other : qp)->qp_num, is_ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS,
              is_ud ? 0 : peer, is_ud ? IBV_QP_SQ_PSN : RETRIES);

    struct ibv_sge data = {(uintptr_t) "ABCDEFGH", 8, 0};
    struct ibv_send_wr *refused, request = {.sg_list = &data, .num_sge = 1, .opcode = IBV_WR_SEND,
                                            .send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED, .wr.ud = {ah, other->qp_num, KEY}};
    for (int round = 0; round < 100; round++) {
        struct ibv_wc done;
        CHECK(!counted_post(qp, &request, &refused));
        /* The model works in each yield. */
        for (int turn = 0; turn < 20; turn++) sched_yield(), usleep(2000);
        /* On UD the send completes before its receive, and on RC after it. */
        CHECK(is_ud || ibv_poll_cq(cq, 1, &done) == 1);
        CHECK(counted_poll(cq, &done) == 1 && done.status == IBV_WC_SUCCESS && done.opcode == IBV_WC_SEND);
        CHECK(!is_ud || ibv_poll_cq(cq, 1, &done) == 1);
    }
    return 0;
}
