/* The last rank dies while the others wait for it. usage: death send|recv|barrier */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    static char data[1 << 20];
    int me, ranks;
    MPI_Init(&count, &arguments), MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Barrier(MPI_COMM_WORLD);
    if (me == ranks - 1) raise(SIGKILL);
    if (!strcmp(arguments[1], "send")) MPI_Ssend(data, sizeof data, MPI_BYTE, ranks - 1, 0, MPI_COMM_WORLD);
    if (!strcmp(arguments[1], "recv")) MPI_Recv(data, sizeof data, MPI_BYTE, ranks - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (!strcmp(arguments[1], "barrier")) MPI_Barrier(MPI_COMM_WORLD);
    puts("nothing was noticed");
    return MPI_Finalize();
}
