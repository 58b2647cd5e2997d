/* Every rank sends 4 MiB to the first, as a gather and as messages. Then they finish at different times. */
#include "check.h"
#include <mpi.h>
#include <unistd.h>

enum { BLOCK = 4 << 20 };

int main(int count, char **arguments) {
    int me, ranks;
    MPI_Init(&count, &arguments), MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    unsigned char *own = filled(me, BLOCK), *all = calloc(ranks, BLOCK);
    MPI_Gather(own, BLOCK, MPI_BYTE, all, BLOCK, MPI_BYTE, 0, MPI_COMM_WORLD);
    for (int rank = 0; me == 0 && rank < ranks; rank++) CHECK(holds(all + (size_t)rank * BLOCK, rank, BLOCK));
    CHECK(MPI_Allreduce(own, all, 0, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS);
    if (me > 0) MPI_Send(own, BLOCK, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    for (int left = ranks - 1; me == 0 && left > 0; left--) {
        MPI_Status status;
        MPI_Recv(all, BLOCK, MPI_BYTE, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &status);
        CHECK(holds(all, status.MPI_SOURCE, BLOCK));
    }
    usleep(me % 3 * 100000);
    if (me == 0) puts("incast passed");
    return MPI_Finalize();
}
