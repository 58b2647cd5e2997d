/* What MPI's datatypes and windows cost in memory and descriptors. Each argument names a part. */
#include "check.h"
#include <dirent.h>
#include <mpi.h>
#include <stddef.h>
#include <sys/resource.h>

#define WORLD MPI_COMM_WORLD
static int rank, ranks;

static long peak_mebibytes(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage), usage.ru_maxrss >> 10;
}

static int descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    return closedir(folder), count;
}

static int heap_mappings(void) {
    int count = 0;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) count += !!strstr(line, "memfd:sinew-heap");
    return fclose(maps), count;
}

/* 192 MiB go from rows with one word between them to rows with three. */
static void gaps(void) {
    enum { ROWS = 3 << 10, WIDTH = 8 << 10 };
    const long pitch = WIDTH + (rank ? 3 : 1);
    long *matrix = malloc(ROWS * pitch * sizeof *matrix);
    for (long i = 0; i < ROWS * pitch; i++) matrix[i] = rank ? -1 : i / pitch * WIDTH + i % pitch;
    MPI_Datatype rows;
    MPI_Type_vector(ROWS, WIDTH, pitch, MPI_LONG, &rows), MPI_Type_commit(&rows);
    long before = peak_mebibytes();
    if (rank == 0) MPI_Send(matrix, 1, rows, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(matrix, 1, rows, 0, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(peak_mebibytes() - before < 48);
    for (long i = 0; rank == 1 && i < ROWS * pitch; i++) CHECK(matrix[i] == (i % pitch < WIDTH ? i / pitch * WIDTH + i % pitch : -1));
    MPI_Type_free(&rows), free(matrix);
}

/* A record packs into 27 bytes, so pieces end within its fields. The receive has room for more than comes. */
static void records(void) {
    typedef struct { char letter; double real; short small; long double wide; } record;
    MPI_Aint places[] = {offsetof(record, letter), offsetof(record, real), offsetof(record, small), offsetof(record, wide)};
    MPI_Datatype type, fields[] = {MPI_CHAR, MPI_DOUBLE, MPI_SHORT, MPI_LONG_DOUBLE};
    MPI_Type_create_struct(4, (int[]){1, 1, 1, 1}, places, fields, &type), MPI_Type_commit(&type);
    for (int count = 1; count < 100000; count = 3 * count + 1) {
        record *out = calloc(count, sizeof *out), *in = calloc(count + 5000, sizeof *in);
        for (int i = 0; i < count; i++) out[i] = (record){i, i * .1, -i, i / 3.L};
        MPI_Status status;
        int received;
        MPI_Sendrecv(out, count, type, (rank + 1) % ranks, 0, in, count + 5000, type, MPI_ANY_SOURCE, 0, WORLD, &status);
        MPI_Get_count(&status, type, &received);
        CHECK(received == count && in[count].letter == 0);
        for (int i = 0; i < count; i++)
            CHECK(in[i].letter == out[i].letter && in[i].real == out[i].real && in[i].small == out[i].small && in[i].wide == out[i].wide);
        free(out), free(in);
    }
    MPI_Type_free(&type);
}

static void windows(void) {
    enum { COUNT = 60 };
    MPI_Win all[COUNT];
    int held = 0, mapped = heap_mappings();
    for (int i = 0; i < COUNT; i++) {
        int *word;
        MPI_Win_allocate(sizeof *word, sizeof *word, MPI_INFO_NULL, WORLD, &word, all + i);
        MPI_Win_fence(0, all[i]);
        MPI_Put(&i, 1, MPI_INT, (rank + 1) % ranks, 0, 1, MPI_INT, all[i]);
        MPI_Win_fence(0, all[i]);
        CHECK(*word == i);
        if (i == 1) held = descriptors();
    }
    CHECK(descriptors() < held + 8);
    for (int i = 0; i < COUNT; i++) MPI_Win_free(all + i);
    CHECK(heap_mappings() < mapped + 8);
}

int main(int count, char **words) {
    const struct { const char *name; void (*run)(void); } parts[] = {{"gaps", gaps}, {"records", records}, {"windows", windows}};
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    for (int i = 1; i < count; i++)
        for (size_t j = 0; j < sizeof parts / sizeof *parts; j++) {
            if (strcmp(words[i], parts[j].name)) continue;
            parts[j].run(), MPI_Barrier(WORLD);
            if (rank == 0) printf("%s passed\n", words[i]), fflush(stdout);
        }
    return MPI_Finalize();
}
