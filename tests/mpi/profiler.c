/* Another tool on MPI's profiling interface, to be built as a library. It counts allreduces. */
#include <mpi.h>
#include <stdio.h>

static int calls;

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    return calls++, PMPI_Allreduce(from, to, count, type, op, comm);
}

int MPI_Finalize(void) { return printf("profiled %d\n", calls), PMPI_Finalize(); }
