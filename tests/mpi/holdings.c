/* Has every rank talk to every other, and then prints what each holds: see tests/tests/large_nodes.rs. */
#include "check.h"
#include <dirent.h>
#include <mpi.h>
#include <sys/stat.h>
#include <unistd.h>

/* Its descriptors, and the bytes of memory in the node segments among them. */
static int descriptors(long *shared) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    ino_t last = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        char target[256] = "";
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0) continue;
        count++;
        if (!strstr(target, "memfd:sinew-node") || fstatat(dirfd(folder), entry->d_name, &file, 0)) continue;
        if (file.st_blocks > 0 && file.st_ino != last) *shared += file.st_blocks * 512, last = file.st_ino;
    }
    return closedir(folder), count;
}

static int mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);) count += strstr(line, "memfd:sinew") != NULL;
    return fclose(maps), count;
}

int main(int argc, char **argv) {
    int rank, size, lengths[] = {8, 3000, 100000};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int *counts = malloc(size * sizeof(int)), *starts = malloc(size * sizeof(int));
    MPI_Request *requests = malloc(2 * size * sizeof(MPI_Request));
    for (int turn = 0; turn < 3; turn++) {
        int length = lengths[turn];
        unsigned char *block = filled(rank, length), *out = malloc(size * length), *in = malloc(size * length);
        for (int peer = 0; peer < size; peer++) {
            memcpy(out + peer * length, block, length);
            counts[peer] = length, starts[peer] = peer * length;
        }
        for (int way = 0; way < 3; way++) {
            memset(in, 0, size * length);
            if (way == 0) MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, MPI_COMM_WORLD);
            if (way == 1) MPI_Alltoallv(out, counts, starts, MPI_BYTE, in, counts, starts, MPI_BYTE, MPI_COMM_WORLD);
            for (int peer = 0; way == 2 && peer < size; peer++) {
                MPI_Irecv(in + peer * length, length, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[2 * peer]);
                MPI_Isend(block, length, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[2 * peer + 1]);
            }
            if (way == 2) MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
            for (int peer = 0; peer < size; peer++) CHECK(holds(in + peer * length, peer, length));
        }
        free(block), free(out), free(in);
    }
    long shared = 0;
    int held = descriptors(&shared), mapped = mappings(), found;
    /* Rings and reserves are given back once they are idle. */
    for (int turn = 0; turn < 2; turn++) {
        MPI_Barrier(MPI_COMM_WORLD);
        for (int look = 0; look < 25; look++) {
            usleep(20000);
            for (int poll = 0; poll < 20; poll++) MPI_Iprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
    }
    shared = 0;
    descriptors(&shared);
    printf("holds %d %d %ld\n", held, mapped, shared / size);
    fflush(stdout);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
