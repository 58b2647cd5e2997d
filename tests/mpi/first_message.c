/* A first message on one node needs nothing of a peer that stays out of MPI. usage, at 4 ranks: first_message FOLDER */
#include "check.h"
#include <mpi.h>
#include <unistd.h>

static void announce(const char *event) { fclose(fopen(event, "w")); }
static void await(const char *event) {
    for (int turns = 0; access(event, F_OK); turns++) CHECK(turns < 6000), usleep(5000);
}

int main(int count, char **arguments) {
    int rank, word = 0, answer = 42;
    MPI_Request request;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CHECK(!chdir(arguments[1]));
    if (rank == 0) {
        MPI_Isend(&answer, 1, MPI_INT, 2, 0, MPI_COMM_WORLD, &request);
        await("received");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        MPI_Send(&answer, 1, MPI_INT, 3, 0, MPI_COMM_WORLD);
        announce("sent");
    } else {
        if (rank == 3) await("sent");
        MPI_Recv(&word, 1, MPI_INT, rank - 2, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 2) announce("received");
        CHECK(word == answer), puts("passed");
    }
    return MPI_Finalize();
}
