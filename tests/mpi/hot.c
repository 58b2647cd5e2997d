/* As tests/examples/hot.rs, under MPI. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { WINDOW = 32 };
static int me, sender;
static double data[WINDOW], room[WINDOW];

__attribute__((noipa)) void counted(void (*step)(void)) {
    step();
    __asm__ volatile("");
}

static void one(void) {
    if (me == sender) MPI_Send(data, 8, MPI_BYTE, !me, 1, MPI_COMM_WORLD);
    else MPI_Recv(room, 8, MPI_BYTE, !me, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}
static void stream(void) {
    MPI_Request requests[WINDOW];
    for (int at = 0; at < WINDOW; at++) {
        if (me == sender) MPI_Isend(data, 8, MPI_BYTE, !me, at, MPI_COMM_WORLD, requests + at);
        else MPI_Irecv(room + at, 8, MPI_BYTE, !me, at, MPI_COMM_WORLD, requests + at);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
}
static void allreduce(void) { MPI_Allreduce(data, room, 2, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }
static void bcast(void) { MPI_Bcast(room, 8, MPI_BYTE, 1, MPI_COMM_WORLD); }

static void path(const char *name, int from, void (*step)(void)) {
    sender = from;
    for (int turn = 0; turn < 15; turn++) {
        MPI_Barrier(MPI_COMM_WORLD);
        usleep(me != sender ? 16000 : me ? 8000 : 0);
        if (me) step();
        else counted(step), printf("mpi-%s\n", name);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    path("send", 0, one), path("recv", 1, one), path("stream-send", 0, stream), path("stream-recv", 1, stream);
    path("allreduce", 1, allreduce), path("bcast", 1, bcast);
    return MPI_Finalize();
}
