/* An MPI program that forks, takes signals, maps its buffer anew and floods its peer. */
#include "check.h"
#include <mpi.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LENGTH = 2 << 20 };
static void ignore(int number) {}
static long peak(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage), usage.ru_maxrss >> 10;
}

int main(int count, char **arguments) {
    int me, found;
    struct sigaction action = {.sa_handler = ignore}, after;
    /* As a Java or Julia runtime does. */
    sigaction(SIGSEGV, &action, NULL), sigaction(SIGALRM, &action, NULL);
    MPI_Init(&count, &arguments), MPI_Comm_rank(MPI_COMM_WORLD, &me);
    CHECK(!sigaction(SIGSEGV, NULL, &after) && after.sa_handler == ignore);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);

    void *place = NULL;
    for (int round = 0; round < 6; round++) {
        place = mmap(place, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (round ? MAP_FIXED : 0), -1, 0);
        unsigned char *data = filled(round, LENGTH);
        if (me == 0) MPI_Send(memcpy(place, data, LENGTH), LENGTH, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        else MPI_Recv(place, LENGTH, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(place, round, LENGTH) && system("true") == 0);
        if (!fork()) _exit(0);
        while (wait(NULL) < 0) continue;
        free(data), MPI_Barrier(MPI_COMM_WORLD);
    }

    long before = peak();
    for (double start = MPI_Wtime(); me == 1 && MPI_Wtime() - start < 0.5;) MPI_Iprobe(0, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    for (int i = 0; i < 100000; i++) me ? MPI_Recv(place, 640, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) : MPI_Send(place, 640, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    CHECK(peak() - before < 16);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL), MPI_Barrier(MPI_COMM_WORLD);
    if (me == 0) puts("process passed");
    return MPI_Finalize();
}
