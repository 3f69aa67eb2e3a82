/* Open MPI's accumulate on a shared window, its fastest, as ../src/rma.rs drives Bellpull's. */
#include "bench.h"

#include <mpi.h>

enum { LONGEST = 8192 };

static MPI_Win window;
static double ones[LONGEST], sums[LONGEST];
static int length;

static void accumulate(uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        MPI_Accumulate(ones, length, MPI_DOUBLE, 1, length == 1 ? 0 : LONGEST, length, MPI_DOUBLE, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
}

static void measure(const char *name, int len, uint64_t count)
{
    length = len;
    throughput(name, count, accumulate);
    MPI_Get(sums, len, MPI_DOUBLE, 1, len == 1 ? 0 : LONGEST, len, MPI_DOUBLE, window);
    MPI_Win_flush(1, window);
    for (int i = 0; i < len; i++) CHECK(sums[i] == (double)(count + count / 10));
}

int main(int count, char **arguments)
{
    int rank;
    double *memory;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pin(rank);
    MPI_Win_allocate_shared(2 * sizeof ones, sizeof *ones, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    memset(memory, 0, 2 * sizeof ones);
    for (int i = 0; i < LONGEST; i++) ones[i] = 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Win_lock_all(0, window);
        measure("short", 1, 2000000);
        measure("long", LONGEST, 20000);
        MPI_Win_unlock_all(window);
    }
    /* The target sleeps meanwhile, as Bellpull's does. */
    MPI_Request over;
    MPI_Ibarrier(MPI_COMM_WORLD, &over);
    for (int done = 0; MPI_Test(&over, &done, MPI_STATUS_IGNORE), !done;) usleep(1000);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
